"""Caption a folder of images in a Ray Data pipeline, on a running pool.

ray start --head
raypool serve configs/cpu-demo.yaml --address auto
python examples/ray_dataset.py photos/ captions/
"""

import sys

import ray

from raypool.data import build_processor


def request(row: dict) -> dict:
    content = [
        {"type": "image_url", "image_url": {"url": row["bytes"]}},
        {"type": "text", "text": "What is this?"},
    ]
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 16, "temperature": 0}


if __name__ == "__main__":
    folder, output = sys.argv[1:] if len(sys.argv) == 3 else sys.exit(__doc__)
    ray.init("auto", ignore_reinit_error=True)
    caption = build_processor("default", preprocess=request)
    images = ray.data.read_binary_files(folder, include_paths=True)
    caption(images).select_columns(["path", "generated_text", "error"]).write_parquet(output)
