"""What an RL trainer does: render an image once, then sample from prompts that it builds in tokens.

raypool serve configs/cpu-demo.yaml
python examples/token_in_token_out.py [http://127.0.0.1:8000]
"""

import base64
import io
import os
import sys

import httpx
from PIL import Image

http = httpx.Client(
    base_url=sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000",
    headers={"Authorization": f"Bearer {os.environ.get('RAYPOOL_API_KEY', 'unused')}"},
    timeout=300,
)


def post(path: str, **body: object) -> dict:
    return http.post(path, json=body).raise_for_status().json()


def tokens(text: str) -> list[int]:
    return post("/tokenize", prompt=text, add_special_tokens=False)["tokens"]


Image.new("RGB", (128, 96), "orange").save(file := io.BytesIO(), "PNG")
url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
message = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
rendered = post("/v1/chat/completions/render", messages=[message])
(place,) = rendered["features"]["mm_placeholders"]["image"]
span = rendered["token_ids"][place["offset"] : place["offset"] + place["length"]]

before, after = tokens("User:"), tokens("What colour is this?\nAssistant:")
features = {
    "mm_hashes": rendered["features"]["mm_hashes"],
    "mm_placeholders": {"image": [{"offset": len(before), "length": len(span)}]},
}
request = {
    "token_ids": before + span + after,
    "sampling_params": {"n": 3, "max_tokens": 12, "temperature": 1, "logprobs": 0},
}

# The key is enough while the pool has the image. If it does not, it asks for the tensors.
response = http.post("/inference/v1/generate", json={**request, "features": features})
if response.is_error and response.json()["error"]["param"] == "features.kwargs_data":
    features["kwargs_data"] = rendered["features"]["kwargs_data"]
    response = http.post("/inference/v1/generate", json={**request, "features": features})

for choice in response.raise_for_status().json()["choices"]:
    text = post("/detokenize", tokens=choice["token_ids"])["prompt"]
    logprob = sum(token["logprob"] for token in choice["logprobs"]["content"])
    print(f"{text!r}: {len(choice['token_ids'])} tokens, log-probability {logprob:.2f}")
