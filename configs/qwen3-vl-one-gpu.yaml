# One GPU of 40 GB or more, shared by an encoder and an engine. The encoder starts first, and the
# engine takes the remaining memory.
model: Qwen/Qwen3-VL-8B-Instruct
encoder: {replicas: 1, gpus: auto}
cache: {max_size: 8GiB}
engine: {replicas: 1, args: {max_model_len: 32768}}
