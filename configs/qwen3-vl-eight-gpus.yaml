# One node with 8 GPUs of 40 GB or more: seven engines, and an encoder with a GPU of its own.
# The encoder keeps images from stalling streams. When its queue grows, the engines encode too.
# This model's tower is nearly half of a new screenshot's work, so even a modest share of new images
# keeps one GPU in eight busy. docs/gpu.md ("Sharing a GPU") has the shares of other models.
model: Qwen/Qwen3-VL-8B-Instruct
encoder: {replicas: 1, gpus: 1}
engine: {replicas: 7, args: {max_model_len: 32768}}
preprocessor: {replicas: 8}
server: {replicas: 4}
