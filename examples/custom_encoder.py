"""A custom encoder that lets a text-only model see one thing: an image's colour.

It returns the model's own embeddings of the colour's name. A real one would run a tower.
"""

import torch
from PIL import Image, ImageColor
from transformers import AutoModel, AutoTokenizer

from raypool import EncoderBackend, Pool, Preprocessed

COLOURS = ["red", "green", "blue", "yellow", "black", "white"]


class ColourEncoder(EncoderBackend):
    def __init__(self, model_id):  # in every preprocessor and encoder, so no weights yet
        self.tokenizer = AutoTokenizer.from_pretrained(model_id)

    def preprocess(self, media):  # on a CPU
        mean = torch.tensor(media.image().resize((1, 1)).getpixel((0, 0)))
        name = min(COLOURS, key=lambda c: (mean - torch.tensor(ImageColor.getrgb(c))).abs().sum())
        ids = self.tokenizer.encode(f" {name}", add_special_tokens=False)
        return Preprocessed(item=torch.tensor(ids), cost=len(ids))

    def build(self, model_id):  # once, in each encoder
        self.table = AutoModel.from_pretrained(model_id).get_input_embeddings()

    def forward_batch(self, items, target_bucket):  # one [cost, width] tensor per item
        return [self.table(ids) for ids in items]


if __name__ == "__main__":
    encoder = {"backend": "custom_encoder:ColourEncoder"}
    with Pool({"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "encoder": encoder}) as pool:
        for colour in ("crimson", "navy"):
            content = [
                {"type": "text", "text": "The picture is"},
                {"type": "image_url", "image_url": {"url": Image.new("RGB", (64, 64), colour)}},
                {"type": "text", "text": ". What color is the picture?"},
            ]
            answer = pool.chat([{"role": "user", "content": content}], temperature=0, max_tokens=12)
            print(f"{colour}: {answer.choices[0].message.content!r}")
