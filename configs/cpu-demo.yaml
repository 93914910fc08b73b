# A small model that runs on two CPU cores.
model: HuggingFaceTB/SmolVLM-256M-Instruct
# Use one tile per image. The model's default is up to 17 tiles, which is slow on a CPU.
processor: {size: {longest_edge: 512}}
engine: {replicas: 1, args: {max_model_len: 2048}}
