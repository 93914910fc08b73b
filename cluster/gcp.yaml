# A Ray cluster on GCP. Start it with `ray up cluster/gcp.yaml`. See docs/deploy.md.
cluster_name: raypool
max_workers: 12
idle_timeout_minutes: 10
provider: {type: gcp, region: us-central1, availability_zone: us-central1-a, project_id: PROJECT_ID}
auth: {ssh_user: ubuntu}

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      machineType: n2-standard-16
      disks: &disks
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 300
            sourceImage: SOURCE_IMAGE  # a Deep Learning VM image, which has Docker
  encoders:
    min_workers: 2
    max_workers: 8
    resources: {CPU: 16, GPU: 1}
    labels: {raypool/role: encoder}
    node_config:
      machineType: g2-standard-16  # one L4
      disks: *disks
      serviceAccounts:  # for buckets; Ray gives only the head an account
        - {email: WORKER_ACCOUNT_EMAIL, scopes: ["https://www.googleapis.com/auth/cloud-platform"]}
      metadata: &driver {items: [{key: install-nvidia-driver, value: "True"}]}
      scheduling: [{onHostMaintenance: TERMINATE}]
  engines:
    min_workers: 2
    max_workers: 4
    resources: {CPU: 48, GPU: 4}
    labels: {raypool/role: engine}
    node_config:
      machineType: a2-highgpu-4g  # four A100
      disks: *disks
      serviceAccounts:  # for buckets; Ray gives only the head an account
        - {email: WORKER_ACCOUNT_EMAIL, scopes: ["https://www.googleapis.com/auth/cloud-platform"]}
      metadata: *driver
      scheduling: [{onHostMaintenance: TERMINATE}]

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

initialization_commands:  # put `docker login` here too if the registry is private
  # The VM installs its NVIDIA driver after it boots. Wait for the driver, or Ray would start the
  # container without GPUs.
  - >-
    if grep -qx 0x10de /sys/bus/pci/devices/*/vendor;
    then timeout 1200 bash -c 'until nvidia-smi; do sleep 5; done'; fi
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
