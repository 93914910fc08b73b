"""Sends a text-only model embeddings in place of words.

raypool serve configs/client-embeddings.yaml
python examples/client_embeddings.py [http://127.0.0.1:8000/v1]
"""

import sys

from openai import OpenAI
from transformers import AutoModel, AutoTokenizer

from raypool import embeddings_to_uri

client = OpenAI(base_url=(sys.argv[1:] or ["http://127.0.0.1:8000/v1"])[0], api_key="unused")
model = client.models.list().data[0].id

# Any [rows, width] tensor will do. The model's own embeddings show that it reads them.
tokenizer = AutoTokenizer.from_pretrained(model)
table = AutoModel.from_pretrained(model).get_input_embeddings()

for country in (" France", " Japan"):
    rows = table.weight[tokenizer.encode(country, add_special_tokens=False)]
    content = [
        {"type": "text", "text": "What is the capital of"},
        {"type": "image_url", "image_url": {"url": embeddings_to_uri(rows)}},
        {"type": "text", "text": "?"},
    ]
    answer = client.chat.completions.create(
        model=model, messages=[{"role": "user", "content": content}], temperature=0, max_tokens=12
    )
    print(f"{list(rows.shape)} {rows.dtype}: {answer.choices[0].message.content!r}")
