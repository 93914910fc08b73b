"""Runs Triton's kernels in its interpreter, on the device's memory itself."""

import ast
import ctypes
import math
import threading
from functools import partial

import numpy as np
import triton.language as tl

from tests.simulated_gpu import launch
from tests.simulated_gpu.launch import Kernel, on_host, tensors_in
from tests.simulated_gpu.vllm_kernels import FAST_TRITON_KERNELS

_MAX_PROGRAMS = 4096
_FEW_ROWS = 16
_interpreting = threading.RLock()
"""The interpreter keeps its state in globals."""
_stored_at = set()
"""An address from each store of the running kernel."""


def adapt_interpreter(interpreter):
    _launch_as_kernels(interpreter)
    _watch_stores(interpreter.InterpreterBuilder)
    _refuse_large_grids(interpreter.InterpreterBuilder)
    _compute_bfloat16_in_float32(interpreter)
    _make_loop_counters_tensors(interpreter.ASTTransformer)
    _skip_autotuning()


def _launch_as_kernels(interpreter):
    executor_class = interpreter.GridExecutor
    interpret = executor_class.__call__
    # It would copy each tensor to the host and back. Some kernels follow pointers in tensors.
    executor_class._init_args_hst = lambda self, args, kwargs: (list(args), kwargs)
    executor_class._restore_args_dev = lambda *_: None

    @launch.below_torch
    def run(executor, *args, **kwargs):
        name, tensors = executor.fn.__name__, tensors_in(args, kwargs)
        if not all(map(_is_reachable, tensors)):
            raise ValueError(f"Pointer argument cannot be accessed from Triton, in {name}")
        # The sampler's few rows are computed at any width, as later kernels follow its indices.
        tall = [t for t in tensors if t.is_floating_point() and t.ndim and len(t) > _FEW_ROWS]
        is_skipped = launch.is_too_large(tensors if name in FAST_TRITON_KERNELS else tall)
        args, kwargs = on_host(args), on_host(kwargs)

        def compute():
            if is_skipped:
                return
            with _interpreting, np.errstate(all="ignore"):
                _stored_at.clear()
                if fast := FAST_TRITON_KERNELS.get(name):
                    _stored_at.add(fast(*args, **kwargs).data_ptr())
                else:
                    interpret(executor, *args, **kwargs)
                kernel.writes = [each for each in kernel.reads if _was_stored_to(*each)]

        kernel = Kernel.of(name, tensors, [], compute)
        try:
            kernel.launch()
        except interpreter.InterpreterError:
            launch.report_missing(name)
            raise

    executor_class.__call__ = run


def _is_reachable(tensor):
    address = ctypes.c_void_p(tensor.data_ptr())
    return not tensor.numel() or launch.driver.simulator_is_known_to_cuda(address)


def _was_stored_to(start, nbytes):
    return any(start <= address < start + nbytes for address in _stored_at)


def _watch_stores(builder):
    """A kernel's signature does not say which of its arguments it writes."""
    store, update = builder.create_masked_store, builder.create_atomic_rmw
    swap = builder.create_atomic_cas

    def note(addresses):
        _stored_at.update(addresses.ravel()[:1].tolist())

    def watched_store(self, pointers, value, mask, *hints):
        note(pointers.data[mask.data.astype(bool)])
        return store(self, pointers, value, mask, *hints)

    def watched_update(self, operation, pointers, value, mask, *ordering):
        note(pointers.data[mask.data.astype(bool)])
        return update(self, operation, pointers, value, mask, *ordering)

    def watched_swap(self, pointers, *rest):
        note(pointers.data)
        return swap(self, pointers, *rest)

    builder.create_masked_store = watched_store
    builder.create_atomic_rmw = watched_update
    builder.create_atomic_cas = watched_swap


def _refuse_large_grids(builder):
    """A program takes the interpreter milliseconds, so the test would seem to hang."""
    set_grid = builder.set_grid_dim

    def checked(self, *grid):
        if math.prod(grid) > _MAX_PROGRAMS:
            raise ValueError(f"a grid of {grid} is too slow; add its kernel to FAST_TRITON_KERNELS")
        set_grid(self, *grid)

    builder.set_grid_dim = checked


def _compute_bfloat16_in_float32(interpreter):
    """NumPy has no bfloat16, so the interpreter would do arithmetic on its bits."""
    builder, handle_class = interpreter.InterpreterBuilder, interpreter.TensorHandle

    def is_narrow(value):
        return isinstance(value, handle_class) and value.dtype.scalar == tl.bfloat16

    def widened(value):
        if not is_narrow(value):
            return value
        return handle_class((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def narrowed(value):
        """To the nearest, and at a tie to the even one."""
        bits = np.ascontiguousarray(value.data, np.float32).view(np.uint32)
        rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return handle_class(rounded.astype(np.uint16), tl.bfloat16)

    def arithmetic(operation):
        def compute(self, *operands):
            result = operation(self, *map(widened, operands))
            was_widened = any(map(is_narrow, operands)) and result.data.dtype == np.float32
            return narrowed(result) if was_widened else result

        return compute

    def cast(self, value, to_type, cast=builder.cast_impl):
        if to_type.scalar == tl.bfloat16:
            return narrowed(cast(self, widened(value), tl.float32))
        return cast(self, widened(value), to_type)

    def dot(self, *operands, dot=builder.create_dot):
        return dot(self, *map(widened, operands))

    for name in ("unary_op", "binary_op", "ternary_op", "create_fma"):
        setattr(builder, name, arithmetic(getattr(builder, name)))
    builder.cast_impl, builder.create_dot = cast, dot
    builder.get_bf16 = lambda self, number: narrowed(self.get_fp32(number))


def _make_loop_counters_tensors(transformer):
    """As they are in compiled Triton. The interpreter makes a tensor of whatever is assigned."""

    def visit_loop(self, loop):
        is_counted = ast.unparse(loop.iter).startswith(("range(", "tl.range("))
        if is_counted and isinstance(loop.target, ast.Name):
            name = partial(ast.Name, loop.target.id)
            assignment = ast.Assign([name(ast.Store())], name(ast.Load()))
            loop.body.insert(0, ast.copy_location(assignment, loop))
        return self.generic_visit(loop)

    transformer.visit_For = visit_loop


def _skip_autotuning():
    from triton.runtime.autotuner import Autotuner

    Autotuner.prune_configs = lambda self, kwargs: self.configs[:1]
    Autotuner._bench = lambda *_, **__: [1.0, 1.0, 1.0]
