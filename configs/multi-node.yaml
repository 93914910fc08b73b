# For the multi-node clusters in cluster/. Two encoders run on one small GPU each, and two engines
# run on four large GPUs each.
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
