"""Call a running pool from Ray tasks, and stream an answer.

ray start --head
raypool serve configs/cpu-demo.yaml --address auto
python examples/ray_tasks.py photo.jpg other.png
"""

import sys
from pathlib import Path

import ray

from raypool import Client


def about(image: Path | bytes) -> list[dict]:
    content = [
        {"type": "image_url", "image_url": {"url": image}},
        {"type": "text", "text": "What is this?"},
    ]
    return [{"role": "user", "content": content}]


@ray.remote(num_cpus=0)
def describe(client: Client, image: bytes) -> str:
    return client.chat(about(image), max_tokens=16, temperature=0).text


if __name__ == "__main__":
    files = [*map(Path, sys.argv[1:])] or sys.exit(__doc__)
    with Client() as client:
        texts = ray.get([describe.remote(client, file.read_bytes()) for file in files])
        for file, text in zip(files, texts, strict=True):
            print(f"{file.name}: {text!r}")
        for chunk in client.stream(about(files[0]), max_tokens=16, temperature=0):
            print(chunk.choices[0].delta.content or "", end="", flush=True)
        print()
