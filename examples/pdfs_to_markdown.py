"""Turn a folder of PDFs into Markdown, a file for each, with IBM's Granite Docling.

    pip install docling-core
    python examples/pdfs_to_markdown.py papers/ markdown/ [flags of `raypool batch`]

Run it again to resume, or after adding PDFs: only the missing pages are read.
"""

import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pyarrow.parquet as pq
from docling_core.types.doc.document import DoclingDocument, DocTagsDocument

MODEL = "ibm-granite/granite-docling-258M"


def read_pages(pdfs: Path, pages: Path, flags: list[str]) -> None:
    """The model answers in DocTags, whose tags are special tokens."""
    command = [str(Path(sys.executable).with_name("raypool")), "batch", MODEL, "--all-kinds"]
    command += ["--input", str(pdfs), "--output", str(pages), "--max-tokens", "4096"]
    command += ["--prompt", "Convert this page to docling."]
    command += ["--params", json.dumps({"skip_special_tokens": False})]
    if status := subprocess.run([*command, *flags], check=False).returncode:
        sys.exit(status)


def markdown_of(doctags: str) -> str:
    tagged = DocTagsDocument.from_doctags_and_image_pairs([doctags], None)
    return DoclingDocument.load_from_doctags(tagged).export_to_markdown()


def write_markdown(pages: Path, folder: Path) -> None:
    texts = defaultdict(list)
    for row in sorted(pq.read_table(pages).to_pylist(), key=lambda row: row.get("page") or 0):
        if not row["in_input"]:  # its PDF is gone, or has fewer pages now
            continue
        if row["error"]:
            print(f"{row['id']}: {row['error']}", file=sys.stderr)
        else:
            texts[row["source_file"]].append(markdown_of(row["text"]))
    for name, each in texts.items():
        (file := (folder / name).with_suffix(".md")).parent.mkdir(parents=True, exist_ok=True)
        file.write_text("\n\n".join(each) + "\n", encoding="utf-8")
        print(file)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    pdfs, folder = map(Path, sys.argv[1:3])
    read_pages(pdfs, folder / ".pages", sys.argv[3:])
    write_markdown(folder / ".pages", folder)
