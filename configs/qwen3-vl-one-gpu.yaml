# One GPU of 40 GB or more. The encoder starts first, and the engine takes the memory that it leaves.
model: Qwen/Qwen3-VL-8B-Instruct
encoder: {replicas: 1, gpus: auto}
cache: {max_size: 8GiB}
engine: {replicas: 1, args: {max_model_len: 32768}}
