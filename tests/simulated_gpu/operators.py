"""Runs each of torch's CUDA operators with its CPU kernel, on the same memory."""

import warnings
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.simulated_gpu import launch
from tests.simulated_gpu.launch import CPU, Kernel, map_tensors, on_host, tensors_in

aten = torch.ops.aten

# These launch no kernel, so torch's own CUDA code runs. `copy_` and what is built on it are below.
_KEPT = {
    *("empty", "empty_strided", "resize_", "resize_as_", "_resize_output_", "set_", "is_set_to"),
    *("view", "view_as_real", "view_as_complex", "as_strided", "as_strided_", "unfold"),
    *("_reshape_alias", "_efficientzerotensor", "record_stream", "is_pinned", "_pin_memory"),
    *("copy_", "_copy_from", "_to_copy", "clone", "_local_scalar_dense", "_fused_sdp_choice"),
}
_TAKE_CPU_INDICES = {"index", "_unsafe_index", "index_put_", "_index_put_impl_"}
# The host needs their result, or its shape, so in CUDA they wait for their stream.
_WAITING = {"equal", "nonzero", "masked_select", "bincount", "_unique2", "unique_consecutive"}
# A CPU's sums depend on the batch around a row. In float64 that is lost in the final rounding, so
# two servers can be compared as strictly in bfloat16 as in float32.
_IN_FLOAT64 = {"mm", "addmm", "bmm", "baddbmm", "convolution"}

_libraries = []
"""torch withdraws a library's kernels once nothing refers to it."""


def replace_once_cuda_starts(_torch):
    torch.cuda._queued_calls.insert(0, (_replace_all, []))


def _replace_all():
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = full_name.partition("::")
        name, _, overload = rest.partition(".")
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CUDA")
        if namespace == "aten" and has_kernel and name not in _KEPT:
            replace(getattr(getattr(aten, name), overload or "default"))
    # These two would otherwise choose among NVIDIA's libraries.
    replace(aten.convolution.default)
    replace(aten.scaled_dot_product_attention.default, _attention)
    replace(aten._fused_rms_norm.default, _rms_norm)
    torchs_copy = torch.library.get_kernel("aten::copy_", "CUDA")
    _register(aten.copy_.default, partial(_copy, torchs_copy), with_keyset=True)
    torch.cuda._sleep = lambda cycles: launch.driver.simulator_stall(launch.current_stream())
    launch.record_and_replay_graphs()


def replace(operator, compute=None):
    """Have it run on the CPU: by `compute`, or else by its own CPU kernel."""
    _register(operator, _Operator(operator, compute))


def _register(operator, function, **options):
    if not _libraries or _libraries[-1].ns != operator.namespace:
        _libraries.append(torch.library.Library(operator.namespace, "IMPL"))
    with warnings.catch_warnings(action="ignore"):  # of replacing a kernel
        _libraries[-1].impl(operator, launch.below_torch(function), "CUDA", **options)


class _Operator:
    def __init__(self, operator, compute):
        self._operator, self._compute = operator, compute
        self._schema = operator._schema
        self._name = self._schema.name.partition("::")[2]

    def __call__(self, *args, **kwargs):
        tensors = tensors_in(args, kwargs)
        self._check_devices(tensors)
        is_masked = self._name == "index" and any(t.dtype == torch.bool for t in tensors[1:])
        must_wait = self._name in _WAITING or is_masked
        if must_wait:
            torch.cuda.current_stream().synchronize()
        call = _Call(self._function(args), args, kwargs)
        is_skipped = launch.is_too_large(tensors) and not must_wait
        try:
            if all(result.alias_info for result in self._schema.returns):
                return self._write_in_place(call, is_skipped)
            return self._return_new(call, is_skipped)
        except NotImplementedError:
            launch.report_missing(self._schema.name)
            raise

    def _check_devices(self, tensors):
        if self._name not in _TAKE_CPU_INDICES and any(t.ndim and not t.is_cuda for t in tensors):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {self._name}")

    def _function(self, args):
        if self._compute:
            return self._compute
        if self._name in _IN_FLOAT64:
            return partial(_in_float64, self._operator.overloadpacket)
        # torch passes a number where the schema has a tensor, which only the whole family takes.
        pairs = zip(self._schema.arguments, args, strict=False)
        has_number = any(isinstance(v, int | float) and str(p.type) == "Tensor" for p, v in pairs)
        return self._operator.overloadpacket if has_number else self._operator

    def _written(self, call):
        """The arguments that it writes to."""
        given = dict(zip((p.name for p in self._schema.arguments), call.args, strict=False))
        given |= call.kwargs
        written = (p for p in self._schema.arguments if p.alias_info and p.alias_info.is_write)
        return [given.get(parameter.name) for parameter in written]

    def _write_in_place(self, call, is_skipped):
        written = self._written(call)
        targets = tensors_in(written)
        if any(p.is_out for p in self._schema.arguments) and not all(t.numel() for t in targets):
            for target, like in zip(targets, tensors_in(call.for_host()()), strict=True):
                target.resize_(like.shape)  # as an empty `out` asks for
        if self._fills_with_zeros(call.args):
            compute = partial(launch.zero, on_host(targets[0]))
        else:
            compute = _nothing if is_skipped else call.for_host()
        Kernel.of(self._name, call.tensors, targets, compute).launch()
        if self._schema.returns:
            return written[0] if len(self._schema.returns) == 1 else tuple(written)

    def _fills_with_zeros(self, args):
        is_zero = self._name == "zero_" or (self._name == "fill_" and repr(args[1]) == "0")
        return is_zero and args[0].is_contiguous()

    def _return_new(self, call, is_skipped):
        on_cpu, is_deferred = call.for_host(), is_skipped or launch.current_capture()
        made = call.shapes() if is_deferred else on_cpu()
        result = map_tensors(partial(torch.empty_like, device=call.device), made)
        places = on_host(tensors_in(result))

        def store(values):
            for place, value in zip(places, tensors_in(values), strict=True):
                place.copy_(value)

        def compute():
            if is_skipped:
                for place in places:
                    launch.zero(place)
            else:
                store(on_cpu())

        writes = tensors_in(result, self._written(call))
        kernel = Kernel.of(self._name, call.tensors, writes, compute)
        if is_deferred:
            kernel.launch()
        else:
            store(made)
            kernel.check_order()
        return result


class _Call:
    """A function, and the arguments with which its operator was called."""

    def __init__(self, function, args, kwargs):
        self._function, self.args, self.kwargs = function, args, kwargs
        self.tensors = tensors_in(args, kwargs)
        self.device = next((t.device for t in self.tensors if t.is_cuda), kwargs.get("device"))

    def for_host(self):
        return partial(self._function, *on_host(self.args), **self._keywords(on_host, CPU))

    def shapes(self):
        """Its results, without their values."""
        meta = partial(map_tensors, _without_data)
        try:
            return self._function(*meta(self.args), **self._keywords(meta, "meta"))
        except NotImplementedError:  # a few operators have no such form
            return self.for_host()()

    def _keywords(self, convert, device):
        keywords = convert(self.kwargs)
        keywords.pop("generator", None)  # a CUDA generator cannot drive a CPU kernel
        return keywords | {"device": device} if "device" in keywords else keywords


def _without_data(tensor):
    if not tensor.is_cuda:
        return tensor
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _nothing():
    pass


def _in_float64(function, *args, out=None, **kwargs):
    wide = map_tensors(
        lambda tensor: tensor.double() if tensor.is_floating_point() else tensor, args
    )
    result = function(*wide, **kwargs).to(args[0].dtype)
    return result if out is None else out.resize_(result.shape).copy_(result)


def _attention(*args, **kwargs):
    """The caller may have chosen one of NVIDIA's kernels, which a CPU lacks."""
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        return _in_float64(aten.scaled_dot_product_attention, *args, **kwargs)


def _rms_norm(x, shape, weight, eps):
    """The second result is only for gradients."""
    return torch.rms_norm(x, shape, weight, eps), x.new_zeros(*x.shape[:-1], 1, dtype=torch.float32)


def _copy(torchs_copy, keys, target, source, non_blocking=False):
    """Between host and device, torch's own code runs, with its real staging and waits."""
    if not isinstance(source, torch.Tensor):
        return target.fill_(source)
    if source.is_meta or target.is_meta:
        return torchs_copy.call_boxed(keys, target, source, non_blocking)
    is_on_device = target.is_cuda and source.is_cuda
    if not is_on_device:
        phase = ", during vLLM's warm-up" if launch.is_in_vllms_warm_up() else ""
        launch.driver.simulator_set_caller(f"{launch.caller()}{phase}".encode())
        torchs_copy.call_boxed(keys, target, source, non_blocking)
    if is_on_device or launch.current_capture():
        if launch.is_too_large([target, source]):
            compute = partial(launch.zero, on_host(target))
        else:
            compute = partial(on_host(target).copy_, on_host(source))
        Kernel.of("a copy", [source], [target], compute).launch()
    return target
