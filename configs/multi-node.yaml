# For the clusters in cluster/: two encoders on small GPUs, and two engines on four large ones each.
model: Qwen/Qwen3-VL-32B-Instruct
encoder:
  replicas: 2
  gpus: 1
  labels: {raypool/role: encoder}
engine:
  replicas: 2
  labels: {raypool/role: engine}
  args: {tensor_parallel_size: 4, max_model_len: 32768}
cache: {max_size: 16GiB}
server: {replicas: 2}
wait_for_nodes_s: 1800
