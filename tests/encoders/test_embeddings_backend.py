import base64

import numpy as np
import pytest
import torch
from safetensors.torch import save, save_file

from raypool import BadRequestError, ConfigError, Media, embeddings_to_uri
from raypool.encoders.embeddings_backend import EmbeddingsBackend
from raypool.encoders.projector import load_projector
from raypool.media.embeddings import embeddings_file, load_embeddings


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_shape_and_dtype_survive_the_uri(dtype):
    sent = torch.randn(8, 3, requires_grad=True).to(dtype).T
    received = load_embeddings(base64.b64decode(embeddings_to_uri(sent).partition(",")[2]), 8)
    assert received.dtype == dtype and received.equal(sent)


def test_an_array_is_written_too():
    assert load_embeddings(embeddings_file(np.ones((2, 8))), 8).dtype == torch.float64


def test_two_tensors_and_an_overflow_are_refused():
    backend = EmbeddingsBackend("none", width=8, dtype="float16")
    with pytest.raises(BadRequestError, match="expected one tensor, got 2"):
        backend.preprocess(Media(save({"a": torch.ones(1, 8), "b": torch.ones(1, 8)})))
    with pytest.raises(BadRequestError, match="finite in float16, got 8"):
        backend.preprocess(Media(embeddings_file(torch.full((1, 8), 1e6))))


def test_a_projector_maps_the_clients_width_to_the_models(tmp_path):
    first, second = torch.nn.Linear(6, 10), torch.nn.Linear(10, 8, bias=False)
    names = torch.nn.ModuleDict({"linear_10": second, "linear_2": first})
    save_file(names.state_dict(), path := tmp_path / "projector.safetensors")
    backend = EmbeddingsBackend("none", width=8, dtype="float32", projector=str(path))
    backend.build("none")

    sent = [torch.randn(2, 6), torch.randn(3, 6)]
    items = [backend.preprocess(Media(embeddings_file(rows))).item for rows in sent]
    for rows, got in zip(sent, backend.forward_batch(items, None), strict=True):
        torch.testing.assert_close(got.cpu(), second(torch.nn.functional.gelu(first(rows))))
    with pytest.raises(BadRequestError, match=r"\[rows, 6\].*got \[2, 8\]"):
        backend.preprocess(Media(embeddings_file(torch.ones(2, 8))))


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        ({"0.weight": (4, 3), "2.weight": (5, 9)}, r"2.weight, of shape \[5, 9\], does not fit"),
        ({"norm.weight": (4,)}, "norm.weight"),
        ({"weight": (4, 3), "scale": (1,)}, r"found \['scale'\]"),
        ({"up.weight": (4, 4), "down.weight": (4, 4)}, "number the layers"),
        (None, "No such file"),
    ],
)
def test_a_bad_projector_is_named(tmp_path, shapes, cause):
    path = tmp_path / "projector.safetensors"
    if shapes:
        save_file({name: torch.ones(shape) for name, shape in shapes.items()}, path)
    with pytest.raises(ConfigError, match=cause):
        load_projector(str(path))
