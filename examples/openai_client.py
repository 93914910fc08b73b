"""The `openai` client, unchanged from what it would be against `vllm serve`.

raypool serve configs/cpu-demo.yaml
python examples/openai_client.py [http://127.0.0.1:8000]
"""

import base64
import io
import os
import sys

from openai import OpenAI
from PIL import Image

server = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000"
client = OpenAI(base_url=f"{server}/v1", api_key=os.environ.get("RAYPOOL_API_KEY", "unused"))
model = client.models.list().data[0].id

Image.new("RGB", (128, 96), "orange").save(file := io.BytesIO(), "PNG")
url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
content = [
    {"type": "image_url", "image_url": {"url": url}},
    {"type": "text", "text": "What colour is this?"},
]
request = {"model": model, "messages": [{"role": "user", "content": content}], "max_tokens": 24}

# The image is encoded for this request, and cached for the next.
choices = {"structured_outputs": {"choice": ["orange", "green", "blue"]}}
answer = client.chat.completions.create(**request, temperature=0, extra_body=choices)
print("One of three:", answer.choices[0].message.content)

usage = {"include_usage": True}
for chunk in client.chat.completions.create(**request, stream=True, stream_options=usage):
    if chunk.choices:
        print(chunk.choices[0].delta.content or "", end="", flush=True)
    else:
        print(f"\n{chunk.usage.prompt_tokens} tokens in, {chunk.usage.completion_tokens} out")
