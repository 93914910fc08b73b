"""The CPU's form of a graph: the tower, compiled ahead of time with frozen weights.

Padding that is nearly free on a GPU costs a CPU whole seconds, so one program with a dynamic batch
size serves every bucket. The program is compiled from the function that vLLM would capture in a
CUDA graph.
"""

import json
import time
import timeit
import zipfile
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.export.pt2_archive._package import AOTICompiledModel

from raypool.encoders.vllm.tower.eager import Inputs
from raypool.encoders.vllm.tower.graphs import Graphs, NoGraphsError
from raypool.encoders.vllm.tower.model import Tower
from raypool.protocol.encoder import DEFAULT_BATCH_COST, doubling

_SIGNATURE = "signature.json"


class _DataAsDetach(torch.overrides.TorchFunctionMode):
    """Turns `weight.data`, which vLLM's RMSNorm reads and export cannot trace, into `detach()`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_data = (
            getattr(func, "__self__", None) is torch.Tensor.data and func.__name__ == "__get__"
        )
        return args[0].detach() if is_data else func(*args, **kwargs or {})


class _Forward(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, values: dict[str, torch.Tensor | None]) -> torch.Tensor:
        with _DataAsDetach():
            return self.model.encoder_cudagraph_forward({**values})


class CompiledGraphs(Graphs):
    """The `Graphs` of a CPU, where every bucket runs the same AOTInductor program."""

    def __init__(self, tower: Tower, buckets: Sequence[int] | None) -> None:
        top = max(tower.budget.mm_max_toks_per_item.get("image", 0), DEFAULT_BATCH_COST)
        super().__init__(tower, buckets or doubling(64, top))
        if list(self.config.paths) != ["default"] or self.config.capture_axes:
            raise NoGraphsError(
                "the tower takes several graphs per bucket, which only CUDA supports"
            )

    def compile(self, inputs: Inputs, folder: Path) -> None:
        """Compile the tower into `folder`.

        `inputs` must hold two images, as `torch.export` treats a dimension of size 1 as fixed.
        """
        values = self._values(inputs)
        tensors = {name: value for name, value in values.items() if value is not None}
        dynamic = {
            name: {0: torch.export.Dim.AUTO} if value is not None and value.ndim else None
            for name, value in values.items()
        }
        archive = folder / "tower.pt2"
        with torch.no_grad():
            program = torch.export.export(_Forward(self.model), (values,), dynamic_shapes=[dynamic])
            signature = dict(zip(tensors, _traced_shapes(program), strict=True))
            options = {"freezing": True, "cpp.dynamic_threads": True}
            # For a single build, precompiled headers double g++'s time and leave 300 MB in /tmp.
            options["aot_inductor.precompile_headers"] = False
            options["cpp.weight_prepack"] = _prepacking_is_faster(self.dtype)
            torch._inductor.aoti_compile_and_package(
                program, package_path=str(archive), inductor_configs=options
            )
        # Unpack the archive once, here. Otherwise each load would unpack it into /tmp, and a killed
        # process would leave the files there.
        with zipfile.ZipFile(archive) as package:
            package.extractall(folder)
        archive.unlink()
        (folder / _SIGNATURE).write_text(json.dumps(signature))

    def load(self, folder: Path) -> None:
        self._signature = json.loads((folder / _SIGNATURE).read_text())
        loader = torch._C._aoti.AOTIModelPackageLoader(str(folder / "tower"), "model", False, 1, -1)
        self._program = AOTICompiledModel(loader)

    def _values(self, inputs: Inputs) -> dict[str, torch.Tensor | None]:
        replay = self.model.prepare_encoder_cudagraph_replay_buffers(
            inputs, self.max_batch_size, self.max_frames_per_batch
        )
        # The program reads raw memory, so each tensor must be contiguous, as it was when traced.
        return {
            name: None if value is None else value.contiguous()
            for name, value in sorted(replay.values.items())
        }

    def replay(
        self, inputs: Inputs, bucket: int, path: str, axis_keys: tuple[Hashable, ...]
    ) -> torch.Tensor | None:
        values = self._values(inputs)
        # The program checks nothing itself. For inputs that it was not made for, run eagerly.
        if not all(_fits(values.get(name), *traced) for name, traced in self._signature.items()):
            return None
        self._replayed.add("compiled")
        return self._program(values)


def _prepacking_is_faster(dtype: torch.dtype) -> bool:
    """Whether matrix products are faster on this CPU with prepacked weights.

    Prepacked weights run on oneDNN. In float32, other weights run on MKL, and the faster library
    differs between CPUs. The test uses CPU time, as the compiler shares its cores with a serving
    pool.
    """
    if dtype != torch.float32 or not torch.backends.mkl.is_available():
        return True
    rows, weight = torch.ones(1024, 1024), torch.ones(3072, 1024)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, len(rows))

    def seconds(product: Callable[[], object]) -> float:
        return min(timeit.repeat(product, timer=time.process_time, number=1, repeat=8))

    plain_s = seconds(lambda: torch.nn.functional.linear(rows, weight))
    onednn = partial(torch.ops.mkldnn._linear_pointwise, rows, packed, None, "none", [], "")
    return seconds(onednn) < 0.9 * plain_s


def _traced_shapes(program: torch.export.ExportedProgram) -> list[tuple[str, list[list[Any]]]]:
    """For each tensor input, its dtype and the least and most that each dimension may be."""

    def bounds(size: int | torch.SymInt) -> list[Any]:
        if isinstance(size, int):
            return [size, size]
        limits = size.node.shape_env.bound_sympy(size.node.expr)
        # Export reports 2 as the least of any dynamic size, but its programs also run on 1.
        least = int(limits.lower) if limits.lower > 2 else 1
        return [least, int(limits.upper) if limits.upper < 2**62 else None]

    names = program.graph_signature.user_inputs
    traced = [node.meta["val"] for node in program.graph.nodes if node.name in names]
    return [(str(value.dtype), [bounds(size) for size in value.shape]) for value in traced]


def _fits(value: torch.Tensor | None, dtype: str, dimensions: list[list[Any]]) -> bool:
    return (
        value is not None
        and (str(value.dtype), value.ndim) == (dtype, len(dimensions))
        and all(
            least <= size and (most is None or size <= most)
            for size, (least, most) in zip(value.shape, dimensions, strict=True)
        )
    )
