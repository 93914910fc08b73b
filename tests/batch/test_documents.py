"""A row for each page of a PDF or a TIFF, and for each clip."""

import gzip
import json
import os
from io import BytesIO

import pyarrow.parquet as pq
import pytest
from PIL import Image

from tests.batch.conftest import Killed
from tests.support.clips import b64, document

ASK = ("--prompt", "?")
# Enough of a PDF to ask for a password: no password gives these hashes.
LOCK = b"/ID [<00><00>] /Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <%s> /U <%s> >>"


def pages(*greys):
    """An inch wide in a PDF, and half as high."""
    return [Image.new("L", (72, 36), grey) for grey in greys]


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "in").mkdir()
    return folder


@pytest.fixture
def run(echo, tmp_path):
    """The model says an image's width and its grey. Returns the rows by id, and the summary."""

    def look(file):
        image = Image.open(BytesIO(file)).convert("L")
        return f"{image.width} {round(image.getpixel((9, 9)), -1)}"

    def run(input, *flags, **expected):
        shown = echo.run(input, tmp_path / "out", *ASK, *flags, **expected)
        rows = pq.read_table(tmp_path / "out").to_pylist()
        assert len({row["id"] for row in rows}) == len(rows)
        return {r["id"]: (r.get("page"), r["error"] or r["text"][:-2]) for r in rows}, shown

    echo.look = look
    return run


def test_each_page_is_a_row_with_its_number_at_the_resolution_asked_for(run, folder):
    (folder / "a.pdf").write_bytes(document(pages(10, 20)))
    (folder / "b.PDF").write_bytes(document(pages(30)))
    assert run(folder, "--dpi", 200)[0] == {
        "a.pdf#page=1": (1, "200 10"),
        "a.pdf#page=2": (2, "200 20"),
        "b.PDF#page=1": (1, "200 30"),
    }
    assert "the dpi changed (200, now 144)" in run(folder, status=1)[1]


def test_a_tiff_of_several_pages_has_a_row_for_each_and_none_for_its_thumbnail(run, folder):
    (thumbnail := Image.new("L", (16, 16))).encoderinfo = {"tiffinfo": {254: 1}}
    (folder / "fax.tif").write_bytes(document([*pages(10), thumbnail, *pages(20)], "TIFF"))
    (folder / "one.tiff").write_bytes(document(pages(30), "TIFF"))
    assert run(folder)[0] == {
        "fax.tif#page=1": (1, "72 10"),
        "fax.tif#page=2": (2, "72 20"),
        "one.tiff": (None, "72 30"),
    }


def test_an_encrypted_or_damaged_file_is_an_error_row_until_it_is_mended(run, folder):
    sound = document(pages(10, 20))
    locked = sound.replace(b"/Root", LOCK % (b"ab" * 32, b"cd" * 32) + b" /Root")
    for name, file in {"cut": sound[:200], "empty": b"", "locked": locked, "sound": sound}.items():
        (folder / f"{name}.pdf").write_bytes(file)
    rows, shown = run(folder)
    assert "is encrypted" in rows["locked.pdf"][1] and "5 of 5 rows" in shown
    assert "is damaged" in rows["cut.pdf"][1] and "is damaged" in rows["empty.pdf"][1]

    (folder / "cut.pdf").write_bytes(sound)
    rows, shown = run(folder)
    assert "This run: 2 rows" in shown and "cut.pdf" not in rows
    assert (rows["cut.pdf#page=1"], rows["cut.pdf#page=2"]) == ((1, "144 10"), (2, "144 20"))


def test_a_half_copied_document_keeps_its_answers_even_when_the_output_is_pruned(run, folder):
    (file := folder / "a.pdf").write_bytes(sound := document(pages(10, 20)))
    run(folder)
    file.write_bytes(sound[:200])
    _, shown = run(folder, "--prune")
    assert "Pruned 0 rows" in shown and "also keeps 2 rows" in shown
    file.write_bytes(sound)
    rows, shown = run(folder, "--prune")
    assert "This run: 0 rows" in shown and "Pruned 1 rows" in shown and len(rows) == 2


def test_a_cut_tiff_is_an_error_row_and_not_its_first_page(run, folder):
    whole = document(pages(10, 20, 30, 40), "TIFF")
    (folder / "cut.tif").write_bytes(whole[: len(whole) // 2 + 50])
    (folder / "misnamed.tif").write_bytes(document(pages(10), "PNG"))
    rows, _ = run(folder)
    assert "is damaged" in rows["cut.tif"][1] and rows["misnamed.tif"] == (None, "72 10")


def test_a_page_that_is_too_large_is_drawn_smaller(run, folder):
    (folder / "poster.pdf").write_bytes(document(pages(10), resolution=0.1))
    assert run(folder)[0]["poster.pdf#page=1"] == (1, "5792 10")


def test_a_thousand_pages_resume_by_page_and_a_copy_does_none_again(run, echo, folder):
    (book := folder / "book.pdf").write_bytes(document(pages(*[10, 20, 30, 40] * 250)))

    def die_after_300():
        if len(echo.asked) >= 300:
            raise Killed

    echo.after_row = die_after_300
    with pytest.raises(Killed):
        run(book, "--rows-per-file", 100)
    echo.after_row = lambda: None
    rows, _ = run(book, "--rows-per-file", 100)
    assert len(echo.asked) == 700
    assert [*rows.values()] == [(n + 1, f"144 {10 + n % 4 * 10}") for n in range(1000)]
    os.utime(book, (1, 1))
    assert run(book)[0] == rows and not echo.asked


def test_documents_and_clips_among_images_are_reported_until_they_are_asked_for(run, folder):
    (folder / "a.png").write_bytes(document(pages(10), "PNG"))
    (folder / "paper.pdf").write_bytes(document(pages(20)))
    rows, shown = run(folder)
    assert [*rows] == ["a.png"] and "'paper.pdf'" in shown and "--all-kinds" in shown
    assert [*run(folder, "--all-kinds")[0]] == ["a.png", "paper.pdf#page=1"]
    (folder / "later.pdf").write_bytes(document(pages(30)))
    assert "later.pdf#page=1" in run(folder)[0]


def test_a_page_in_a_table_needs_the_same_resolution_in_every_run(run, folder):
    (folder / "a.pdf").write_bytes(document(pages(10)))
    (table := folder / "rows.csv").write_text("image\na.pdf")
    run(table)
    assert "the dpi changed (144, now 200)" in run(table, "--dpi", 200, status=1)[1]


def test_a_document_that_is_saved_again_while_it_is_answered_is_done_again(run, echo, folder):
    (book := folder / "a.pdf").write_bytes(document(pages(10, 20, 30)))
    echo.after_row = lambda: len(echo.asked) == 1 and book.write_bytes(document(pages(40, 50, 60)))
    run(folder)
    echo.after_row = lambda: None
    assert [text for _, text in run(folder)[0].values()] == ["144 40", "144 50", "144 60"]
    assert len(echo.asked) == 1


@pytest.mark.parametrize("greys", [(40,), (40, 50, 60, 70)])
def test_a_document_whose_pages_were_counted_before_it_was_saved_again(run, echo, folder, greys):
    (folder / "a.pdf").write_bytes(document(pages(10)))
    (book := folder / "b.pdf").write_bytes(document(pages(20, 30)))
    echo.after_row = lambda: len(echo.asked) == 1 and book.write_bytes(document(pages(*greys)))
    run(folder)
    echo.after_row = lambda: None
    rows, _ = run(folder, "--prune")
    assert [text for _, text in rows.values()] == [f"144 {grey}" for grey in (10, *greys)]


def test_a_compressed_document_is_skipped_by_name(run, folder):
    (folder / "a.pdf").write_bytes(file := document(pages(10)))
    (packed := folder / "b.pdf.gz").write_bytes(gzip.compress(file))
    assert "'b.pdf.gz': a compressed image, document or clip; unpack it" in run(folder)[1]
    assert "b.pdf.gz is a compressed" in run(packed, status=1)[1]


def test_a_cell_names_a_page(run, folder):
    (folder / "a.pdf").write_bytes(document(pages(10, 20)))
    (folder / "one.pdf").write_bytes(document(pages(30)))
    cells = "a.pdf#page=2", "one.pdf", "a.pdf", "a.pdf#page=3"
    (table := folder / "rows.csv").write_text("\n".join(("image", *cells)))
    second, only, which, beyond = (text for _, text in run(table)[0].values())
    assert (second, only) == ("144 20", "144 30")
    assert "has 2 pages; name one" in which and "no page 3" in beyond


def test_clips_come_from_a_folder_from_columns_and_from_messages(run, echo, folder, tmp_path):
    echo.look = bytes.decode
    (folder / "a.mp4").write_text("film")
    (folder / "b.flac").write_text("song")
    assert run(folder)[0] == {"a.mp4": (None, "video film"), "b.flac": (None, "audio song")}

    (folder / "c.png").write_text("photo")
    heard = {"type": "input_audio", "input_audio": {"data": "c29uZw==", "format": "wav"}}
    lines = [
        {"video": "a.mp4", "audio": ["b.flac"]},
        {"video": "an id", "prompt": "text"},
        {"prompt": [{"type": "video"}, heard], "video": "a.mp4"},
        {"image": "c.png", "video": "a.mp4"},
    ]
    (table := folder / "rows.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert "it needs --video-column" in echo.run(table, tmp_path / "usual", *ASK)
    both = "video film audio song"
    assert sorted(echo.asked) == ["photo ?", "text", both, f"{both} ?"]
    echo.run(table, tmp_path / "named", *ASK, "--video-column", "video")
    assert "photo video film ?" in echo.asked


def test_a_clips_column_holds_base64_and_is_left_alone_beside_a_messages_image(echo, tmp_path):
    (tmp_path / "c.png").write_text("photo")
    lines = [
        {"audio": b64(b"la" * 500)},
        {"prompt": [{"type": "image", "image": "c.png"}], "video": "source.mp4"},
    ]
    (table := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, lines)))
    echo.run(table, tmp_path / "out", *ASK)
    assert sorted(echo.asked) == [f"audio {'la' * 500} ?", "photo"]


def test_a_cell_that_says_video_is_no_header(echo, tmp_path):
    (table := tmp_path / "rows.csv").write_text("prompt,kind\none,video\nvideo,audio\n")
    echo.run(table, tmp_path / "out")
    assert sorted(echo.asked) == ["one", "video"]
