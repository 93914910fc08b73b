# configs/cpu-demo.yaml, with few enough graphs and warm-up steps for a simulated GPU.
model: HuggingFaceTB/SmolVLM-256M-Instruct
processor: {size: {longest_edge: 512}}
router: {buckets: [64], encode_on: encoders}
engine:
  args:
    max_model_len: 256
    max_num_batched_tokens: 128
    max_num_seqs: 1
    limit_mm_per_prompt: {image: 1}
