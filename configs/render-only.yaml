# A server that only renders and tokenizes prompts, for engines that run elsewhere.
# It runs on CPUs and loads no weights.
model: Qwen/Qwen3-VL-8B-Instruct
encoder: {replicas: 0}
engine: {replicas: 0, args: {max_model_len: 32768}}
cache: {max_pixels_size: 2GiB}
