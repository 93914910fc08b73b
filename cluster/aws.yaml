# A Ray cluster on AWS. Start it with `ray up cluster/aws.yaml`. See docs/deploy.md.
cluster_name: raypool
max_workers: 12
idle_timeout_minutes: 10
provider: {type: aws, region: us-west-2}
auth: {ssh_user: ubuntu}

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m7i.4xlarge
      ImageId: &image AMI_ID  # your region's Deep Learning Base GPU AMI, which has Docker
      BlockDeviceMappings: &disk [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 300}}]
      # The head's role needs AmazonEC2FullAccess, access to your buckets, and iam:PassRole on the
      # workers' role. Ray's default role lacks that iam:PassRole, so no worker would launch.
      IamInstanceProfile: {Arn: HEAD_PROFILE_ARN}
  encoders:
    min_workers: 2
    max_workers: 8
    resources: {CPU: 16, GPU: 1}
    labels: {raypool/role: encoder}
    node_config:
      InstanceType: g6.4xlarge  # one L4
      ImageId: *image
      BlockDeviceMappings: *disk
      IamInstanceProfile: {Arn: WORKER_PROFILE_ARN}  # for buckets; Ray gives only the head a role
  engines:
    min_workers: 2
    max_workers: 4
    resources: {CPU: 48, GPU: 4}
    labels: {raypool/role: engine}
    node_config:
      InstanceType: g6e.12xlarge  # four L40S
      ImageId: *image
      BlockDeviceMappings: *disk
      IamInstanceProfile: {Arn: WORKER_PROFILE_ARN}  # for buckets; Ray gives only the head a role

docker:
  image: REGISTRY/raypool:0.2.0  # built from cluster/Dockerfile
  container_name: raypool
  run_options:
    - --ulimit nofile=65536:65536
    - --env RAY_AUTH_MODE=token
    - --volume /var/cache/huggingface:/root/.cache/huggingface

# `ray get-auth-token --generate` makes this file. Every node and client needs the same token.
file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token

initialization_commands: []  # put `docker login` here if the registry is private
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

# The head node offers no CPU to Ray, so no engine, encoder or preprocessor runs there.
# It runs the router, the supervisor, the front ends and Serve's controller.
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --num-cpus=0 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
