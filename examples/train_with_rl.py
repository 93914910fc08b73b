"""Teaches a tiny random Qwen3-VL to name a square's colour, by policy gradients, on a CPU.

python examples/train_with_rl.py [--train-tower] [--steps 60]

It makes the model, starts `raypool serve` on it, and then at each step samples through the token
routes, checks the sampler's log-probabilities against its own, learns, and sends the weights.
"""

import argparse
import base64
import io
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import torch
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

COLOURS = ["red", "green", "blue", "yellow"]
IMAGES, ROLLOUTS = 16, 8
SPECIAL = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
TEMPLATE = (
    "{% for message in messages %}{% for part in message.content %}{% if part.type == 'image' %}"
    "<|vision_start|><|image_pad|><|vision_end|>{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endfor %}"
)


def new_model(folder: Path) -> tuple[hf.PreTrainedModel, hf.ProcessorMixin]:
    words = ["<end>", "<unknown>", "what", "colour", "?", *COLOURS, *SPECIAL.values()]
    plain = Tokenizer(models.WordLevel({word: id for id, word in enumerate(words)}, "<unknown>"))
    plain.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=plain, eos_token="<end>", extra_special_tokens=SPECIAL
    )
    sizes = {"hidden_size": 128, "intermediate_size": 256}
    text = sizes | {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    text |= {"head_dim": 64, "vocab_size": len(words), "max_position_embeddings": 256}
    mrope = {"mrope_section": [12, 10, 10], "mrope_interleaved": True}
    text["rope_parameters"] = {"rope_type": "default", **mrope}
    vision = sizes | {"depth": 2, "num_heads": 2, "out_hidden_size": 128}
    vision |= {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    ids = {f"{name}_id": words.index(token) for name, token in SPECIAL.items()}
    config = hf.Qwen3VLConfig(text_config=text, vision_config=vision, **ids)
    size = {"shortest_edge": 64 * 64, "longest_edge": 128 * 128}
    processor = hf.Qwen3VLProcessor(
        hf.Qwen2VLImageProcessor(patch_size=16, size=size),
        tokenizer,
        hf.Qwen3VLVideoProcessor(size=size),
        chat_template=TEMPLATE,
    )
    model = hf.AutoModelForImageTextToText.from_config(config)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def question(colour: str) -> list[dict]:
    image, (x, y) = Image.new("RGB", (64, 64), "grey"), random.choices(range(16), k=2)
    image.paste(colour, (x, y, x + 48, y + 48))
    image.save(file := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    picture = {"type": "image_url", "image_url": {"url": url}}
    return [{"role": "user", "content": [picture, {"type": "text", "text": "what colour ?"}]}]


@contextmanager
def serving(model: Path) -> Iterator[httpx.Client]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    config = model.with_name("pool.yaml")
    config.write_text(f"model: {model.name}\nencoder: {{graphs: off}}\n")
    key = os.urandom(16).hex()
    switches = {"VLLM_SERVER_DEV_MODE": "1", "RAYPOOL_API_KEY": key}
    server = subprocess.Popen(
        [Path(sys.executable).with_name("raypool"), "serve", config, f"--port={port}"],
        cwd=model.parent,
        env={"VLLM_LOGGING_LEVEL": "ERROR", **os.environ, **switches},
    )
    headers = {"Authorization": f"Bearer {key}"}
    try:
        with httpx.Client(
            base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=300
        ) as http:
            while server.poll() is None:
                with suppress(httpx.TransportError):
                    if http.get("/health").is_success:
                        break
                time.sleep(1)
            yield http
    finally:
        server.terminate()
        server.wait()


def train(folder: Path, steps: int, trains_tower: bool) -> None:
    model, processor = new_model(folder / "first")
    model.model.visual.requires_grad_(trains_tower)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=5e-4)
    colours = [COLOURS[number % len(COLOURS)] for number in range(IMAGES)]
    questions = [*map(question, colours)]
    right = torch.tensor(processor.tokenizer.convert_tokens_to_ids(colours))
    inputs = processor.apply_chat_template(
        questions, tokenize=True, return_dict=True, return_tensors="pt"
    )

    with serving(folder / "first") as http, ThreadPoolExecutor(IMAGES) as threads:

        def post(path: str, **body: object) -> dict:
            return http.post(path, json=body).raise_for_status().json()

        def roll_out(prompt: dict, seed: int) -> list[dict]:
            sampling = {"n": ROLLOUTS, "max_tokens": 1, "temperature": 1, "logprobs": 0}
            body = prompt | {"sampling_params": sampling | {"seed": seed}}
            return post("/inference/v1/generate", **body)["choices"]

        # Once. From here on a prompt names its image by a key, which outlasts every update.
        render = "/v1/chat/completions/render"
        prompts = [post(render, messages=each, mm_payload="none") for each in questions]
        for step in range(steps):
            seeds = random.sample(range(1 << 30), IMAGES)
            groups = [*threads.map(roll_out, prompts, seeds)]
            tokens = torch.tensor([[c["token_ids"][0] for c in group] for group in groups])
            sampled = [[c["logprobs"]["content"][0]["logprob"] for c in group] for group in groups]

            logprobs = model(**inputs).logits[:, -1].log_softmax(-1).gather(1, tokens)
            gap = (logprobs.detach() - torch.tensor(sampled)).abs().max().item()
            if gap > 1e-3:
                raise SystemExit(f"step {step}: the sampler is {gap:.1e} from the trainer")
            rewards = (tokens == right[:, None]).float()
            encoded = http.get("/v1/pool").json()["images_encoded"]
            print(f"step {step}: reward {rewards.mean():.2f}, gap {gap:.1e}, encoded {encoded}")

            optimizer.zero_grad()
            (-(rewards - rewards.mean(1, keepdim=True)) * logprobs).mean().backward()
            optimizer.step()
            model.save_pretrained(latest := folder / "latest")
            post("/collective_rpc", method="reload_weights", kwargs={"weights_path": str(latest)})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--train-tower", action="store_true")
    args = parser.parse_args()
    hf.logging.disable_progress_bar()
    hf.set_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        train(Path(scratch), args.steps, args.train_tower)
