"""SmolVLM answers questions about a few small images, some of them twice.

python examples/demo.py [IMAGE [QUESTION [CONFIG]]]
"""

import sys
import time
from io import BytesIO
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont
from rich.console import Console
from rich.text import Text

from raypool import Pool, RaypoolError, load_image

CONFIG = Path(__file__).parent.parent / "configs" / "cpu-demo.yaml"
console = Console(highlight=False, soft_wrap=True)


def shape(kind: str, colour: str) -> bytes:
    image = Image.new("RGB", (384, 384), "white")
    getattr(ImageDraw.Draw(image), kind)((72, 72, 312, 312), fill=colour)
    return png(image)


def sign(words: str) -> bytes:
    image = Image.new("RGB", (384, 384), "gold")
    font = ImageFont.load_default(72)
    ImageDraw.Draw(image).text((192, 192), words, "black", font, anchor="mm")
    return png(image)


def png(image: Image.Image) -> bytes:
    image.save(file := BytesIO(), "PNG")
    return file.getvalue()


def fast_form(encoder: dict[str, Any]) -> str:
    return "CUDA-graphed" if encoder["gpus"] else "compiled"


def ask(pool: Pool, name: str, image: bytes, question: str) -> None:
    content = [
        {"type": "image_url", "image_url": {"url": image}},
        {"type": "text", "text": question},
    ]
    before = pool.stats()["encoders"][0]
    answer = pool.chat([{"role": "user", "content": content}], temperature=0, max_tokens=48)
    encoder = pool.stats()["encoders"][0]

    if answer.trace.sources == ["hit"]:
        source = Text("cache hit", "green")
    else:
        form = "the engine's own"
        if encoder["graph_runs"] > before["graph_runs"]:
            form = fast_form(encoder)
        elif encoder["eager_runs"] > before["eager_runs"]:
            form = "eager"
        source = Text(f"miss, {form} tower", "yellow")
    stages = "  ".join(f"{stage} {s * 1000:.0f}" for stage, s in answer.trace.seconds.items())
    console.print(Text.assemble("\n", (name, "bold"), f": {question}"))
    console.print(Text(f"  {answer.choices[0].message.content.strip()}", "cyan"))
    console.print(Text.assemble("  ", source, (f"  |  {stages} ms", "dim")))


def wait_for_compiler(pool: Pool) -> None:
    if pool.stats()["encoders"][0]["graphs"] == "compiling":
        console.print("\nWaiting for the tower to compile. Later runs load it from disk.")
    while (encoder := pool.stats()["encoders"][0])["graphs"] == "compiling":
        time.sleep(1)
    if encoder["graphs"] != "ready":
        console.print(Text(f"\nThe tower stays eager: {encoder['eager_reason']}", "red"))


def show(pool: Pool, own: bytes | None, question: str) -> None:
    circle, board = shape("ellipse", "red"), sign("OPEN")
    ask(pool, "a red circle", circle, "What shape is in the picture?")
    ask(pool, "a red circle", circle, "What colour is the circle?")
    wait_for_compiler(pool)
    ask(pool, "a sign", board, "What word is written in the picture?")
    ask(pool, "a sign", board, "What colour is the background?")
    ask(pool, "a blue square", shape("rectangle", "blue"), "What colour is the square?")
    if own:
        ask(pool, "your image", own, question or "Describe this image in one sentence.")
        ask(pool, "your image", own, "What is the main colour?")

    stats = pool.stats()
    encoder = stats["encoders"][0]
    console.print(
        f"\nimages encoded: {stats['images_encoded']}, cache hits: {stats['cache']['hits']}, "
        f"{fast_form(encoder)} runs: {encoder['graph_runs']}, eager runs: {encoder['eager_runs']}"
    )


def main(path: str = "", question: str = "", config: str = "") -> None:
    own = None
    if path:
        try:
            load_image(own := Path(path).expanduser().read_bytes())  # before the long start
        except (OSError, RaypoolError) as error:
            sys.exit(f"{path}: {getattr(error, 'strerror', error)}")
    with Pool(config or CONFIG) as pool:
        show(pool, own, question)


if __name__ == "__main__":
    main(*sys.argv[1:4])
