"""One step of a trainer that cannot be installed beside raypool: roll out, update, roll out again.

VLLM_SERVER_DEV_MODE=1 raypool serve MODEL                 # in raypool's environment
pip install ./client                                       # in the trainer's
python examples/train_over_http.py http://127.0.0.1:8000 photo.jpg CHECKPOINT

CHECKPOINT stands for what a training step has saved: a folder of MODEL's weights, changed.
"""

import json
import sys
from pathlib import Path

from raypool_client import Client

url, image, checkpoint = sys.argv[1:] if len(sys.argv) == 4 else sys.exit(__doc__)
pool = Client(url)
content = [
    {"type": "image_url", "image_url": {"url": Path(image)}},
    {"type": "text", "text": "What is this?"},
]
prompt = pool.render([{"role": "user", "content": content}])


def roll_out() -> list[int]:
    answer = pool.generate(prompt["token_ids"], prompt["features"], temperature=0, max_tokens=8)
    return answer["choices"][0]["token_ids"]


before = roll_out()
pool.pause(mode="keep")
pool.collective_rpc("reload_weights", kwargs={"weights_path": Path(checkpoint).absolute()})
pool.resume()
print(json.dumps({"before": before, "after": roll_out()}))
