# Renders and tokenizes on CPUs, with no weights, for engines that run elsewhere.
model: Qwen/Qwen3-VL-8B-Instruct
encoder: {replicas: 0}
engine: {replicas: 0, args: {max_model_len: 32768}}
cache: {max_pixels_size: 2GiB}
