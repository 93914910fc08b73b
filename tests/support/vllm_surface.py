"""Lists all of vLLM that raypool has had to decide on: what users can ask for, and its hooks.

tests/vllm_compat/test_upgrade.py compares the list with the recorded one, and says what to do about
a difference. This renews the record:

    python -m tests.support.vllm_surface

It needs a process of its own, because vLLM's CPU worker patches torch as it is imported.
"""

import inspect
import json
import os
import pkgutil
import re
import sys
import typing
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace

RECORD = Path(__file__).parents[1] / "vllm_compat" / "surface.json"
TASKS = ("generate", "embed", "token_embed", "classify")
# Classes that stand in for one of vLLM's, or are mixed into one, without naming it as a base.
STAND_INS = {
    "frontend.vllm.client:PoolEngineClient": "engine.protocol:EngineClient",
    "engine.vllm.text_model:_TakesRows": "model_executor.models.interfaces:SupportsMultiModal",
    "engine.vllm.worker:PoolWorker": "v1.worker.cpu_worker:CPUWorker",  # without a GPU
    "encoders.vllm.processor.listed_frames:_BlankFrames": "multimodal.media:ImageMediaIO",
}
# vLLM may call any method of these on raypool's objects, so a new method needs a decision too.
INTERFACES = (
    "engine.protocol:EngineClient",
    "distributed.ec_transfer.ec_connector.base:ECConnectorBase",
    "v1.core.encoder_cache_manager:EncoderCacheManager",
)


def is_vllms(thing):
    return getattr(thing, "__module__", "").startswith("vllm.")


def declared_routes():
    """Each method and path in vLLM's source, whatever switch or kind of model it needs."""
    import vllm

    files = Path(vllm.__file__).parent.glob("entrypoints/**/*.py")
    source = "".join(file.read_text() for file in files)
    decorated = re.findall(r'@\w+\.(get|post|put|patch|delete|websocket)\(\s*"(/[^"]*)"', source)
    added = re.findall(r'add_api_route\(\s*"(/[^"]*)"[^)]*?methods=\["(\w+)"', source)
    return sorted({*decorated, *((method.lower(), path) for path, method in added)})


def served_routes(task):
    """vLLM's routes that a pool of this task mounts when every switch is on."""
    from starlette.datastructures import State

    from raypool.frontend.vllm.routers import vllm_routes
    from raypool.vllm_compat.args import serve_parser

    os.environ.update(VLLM_SERVER_DEV_MODE="1", VLLM_ALLOW_RUNTIME_LORA_UPDATING="1")
    args = serve_parser().parse_args(["--enable-scale-out", "--enable-tokenizer-info-endpoint"])
    model_config = SimpleNamespace(
        get_pooling_task=lambda _: None if task == "generate" else task,
        hf_config=SimpleNamespace(num_labels=1),
    )
    layer = SimpleNamespace(
        args=args,
        tasks=(task,),
        task=task,
        state=State({"args": args}),
        prompts=SimpleNamespace(model_config=model_config),
        info=SimpleNamespace(resolved=SimpleNamespace(uses_model_processor=True)),
    )
    return vllm_routes(layer)


def request_fields():
    """Those of each served route's query and body, and of every record of vLLM's in a body."""
    from vllm.entrypoints.serve.sagemaker import api_router as sagemaker
    from vllm.multimodal.media import AudioMediaIO, ImageMediaIO, VideoMediaIO

    found, seen = [], set()

    def visit(annotation):
        for argument in typing.get_args(annotation):
            visit(argument)
        if inspect.isclass(annotation) and is_vllms(annotation) and annotation not in seen:
            seen.add(annotation)
            for name, inner in fields_of(annotation).items():
                found.append(f"{annotation.__name__}.{name}")
                visit(inner)

    for route in (route for task in TASKS for route in served_routes(task)):
        found += [f"{route.path}?{field.name}" for field in route.dependant.query_params]
        read_by_hand = r'(?:body|query_params)(?:\.get\w*\(|\[)"(\w+)"'
        by_hand = re.findall(read_by_hand, inspect.getsource(route.endpoint))
        found += [f"{route.path} {name}" for name in by_hand]
        for field in route.dependant.body_params:
            visit(field.field_info.annotation)
    kinds = re.findall(r"get_(\w+)_invocation_types", inspect.getsource(sagemaker))
    found += [f"/invocations takes {kind} requests" for kind in kinds]
    for loader in (AudioMediaIO, ImageMediaIO, VideoMediaIO):  # they take `media_io_kwargs`
        found += [f"{loader.__name__}.{name}" for name in inspect.signature(loader).parameters]
    return found


def fields_of(record):
    if hasattr(record, "model_fields"):
        return {name: field.annotation for name, field in record.model_fields.items()}
    hints = typing.get_type_hints(record)
    return {name: hint for name, hint in hints.items() if not name.startswith("_")}


def own_classes():
    """Each class of raypool's `vllm` packages, with the classes of vLLM's whose place it takes."""
    from vllm.multimodal.video import VideoBackend

    import raypool
    from raypool.encoders.vllm.processor.video_loader import with_source

    # The video loader's class is made anew for each video.
    classes = {type(with_source(VideoBackend(), None, print))}
    for module in pkgutil.walk_packages(raypool.__path__, "raypool."):
        if not {"vllm", "vllm_compat"} & {*module.name.split(".")}:
            continue
        members = inspect.getmembers(import_module(module.name), inspect.isclass)
        classes |= {member for _, member in members if member.__module__ == module.name}
    yield from ((own, own.__mro__) for own in classes)
    for own, theirs in STAND_INS.items():
        yield resolve_name(f"raypool.{own}"), resolve_name(f"vllm.{theirs}").__mro__


def overrides():
    """Each class of raypool's, a class of vLLM's, and the name of a method that both define."""
    for own, bases in own_classes():
        ours = [base for base in own.__mro__ if base.__module__.startswith("raypool.")]
        for theirs in filter(is_vllms, bases):
            names = {name for base in ours for name in vars(base)} & methods_of(theirs)
            for name in names if theirs in own.__mro__ else names - {"__init__"}:
                yield own, theirs, name


def methods_of(cls):
    kinds = classmethod | staticmethod | property
    members = vars(cls).items()
    return {name for name, m in members if inspect.isfunction(m) or isinstance(m, kinds)}


def signature(owner, name):
    """Without annotations, which change more often than what a function takes."""
    member = getattr(owner, name)
    label = f"{owner.__name__}.{name}"
    if isinstance(member, property):
        return label
    parameters = inspect.signature(member).parameters.values()
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    shown = re.sub(r" at 0x\w+", "", str(bare))  # a default's address differs from run to run
    return f"{label}{shown}{' async' * inspect.iscoroutinefunction(member)}"


def hooks():
    from vllm import _cpu_ops, _custom_ops

    from raypool.vllm_compat.cpu.platform import KERNELS

    found = [signature(theirs, name) for _, theirs, name in overrides()]
    for callers in (_cpu_ops, _custom_ops):  # they hand their arguments on to the kernels
        found += [signature(callers, k.__name__) for k in KERNELS if hasattr(callers, k.__name__)]
    return found


def misfits():
    """The overrides that would raise if vLLM called them with all that its own method takes."""
    for own, theirs, name in overrides():
        ours, original = getattr(own, name), getattr(theirs, name)
        if theirs not in own.__mro__ or name == "__init__" or not callable(original):
            continue
        parameters = inspect.signature(original).parameters.values()
        by_position = [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        if any(p.kind == p.VAR_POSITIONAL for p in parameters) and not by_position:
            continue  # an overloaded method, whose signature names nothing
        by_name = {p.name: p for p in parameters if p.kind == p.KEYWORD_ONLY}
        try:
            inspect.signature(ours).bind(*by_position, **by_name)
        except TypeError as error:
            yield f"{own.__name__} does not fit {signature(theirs, name)}: {error}"


def surface():
    from vllm.distributed.weight_transfer import WeightTransferEngineFactory
    from vllm.renderers.chat_utils.chat_message import MM_PARSER_MAP

    from raypool.vllm_compat.args import serve_parser

    interfaces = [resolve_name(f"vllm.{path}") for path in INTERFACES]
    sections = {
        "routes": [f"{path} {method.upper()}" for method, path in declared_routes()],
        "fields": request_fields(),
        "content parts": MM_PARSER_MAP,
        "flags": [action.dest for action in serve_parser()._actions],
        "transports": WeightTransferEngineFactory._registry,
        "interfaces": [
            f"{cls.__name__}.{name}"
            for cls in interfaces
            for name in methods_of(cls)
            if not name.startswith("_")
        ],
        "hooks": hooks(),
    }
    return {section: sorted({*entries}) for section, entries in sections.items()}


if __name__ == "__main__":
    target = Path(sys.argv[1]) if sys.argv[1:] else RECORD
    found = surface()
    if problems := sorted({*misfits()}):
        sys.exit("\n".join(problems))
    target.write_text(json.dumps(found, indent=1) + "\n")
