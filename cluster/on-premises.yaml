# A Ray cluster on your own machines. Start it with `ray up cluster/on-premises.yaml`.
# See docs/deploy.md.
# This launcher has only one kind of worker, so a file on each worker labels its role.
# On each worker, run one of:
#   echo 'raypool/role: encoder' | sudo tee /etc/raypool-labels.yaml
#   echo 'raypool/role: engine' | sudo tee /etc/raypool-labels.yaml
cluster_name: raypool
provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12, 192.0.2.21, 192.0.2.22]
auth: {ssh_user: ubuntu}
min_workers: 4
max_workers: 4

docker:
  image: REGISTRY/raypool:0.2.0  # built from cluster/Dockerfile
  container_name: raypool
  run_options:
    - --ulimit nofile=65536:65536
    - --env RAY_AUTH_MODE=token
    - --volume /var/cache/huggingface:/root/.cache/huggingface
  worker_run_options:
    - --volume /etc/raypool-labels.yaml:/etc/raypool-labels.yaml:ro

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
  - ray start --address=$RAY_HEAD_IP:6379 --labels-file=/etc/raypool-labels.yaml
