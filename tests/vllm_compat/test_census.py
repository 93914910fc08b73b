"""Every multimodal architecture of vLLM's has a state, and docs/models.md gives it."""

import inspect
from contextlib import suppress

import pytest
from vllm.model_executor.model_loader import get_model_cls
from vllm.model_executor.models import registry
from vllm.model_executor.models.interfaces import SupportsMultiModal, supports_multimodal
from vllm.model_executor.models.interfaces_base import is_pooling_model

from raypool import Config
from raypool.protocol.keys import fingerprint
from raypool.vllm_compat.architectures import UNMARKED
from raypool.vllm_compat.args import model_config
from tests.support.checkpoints import FAMILIES, WITH_SOUND, build
from tests.support.crowds import h2ovl
from tests.support.pooling import late_interaction
from tests.support.servers import SMOLVLM, SMOLVLM2
from tests.vllm_compat import census

pytestmark = pytest.mark.slow

OTHERS = "f5c113523369b288"
SERVED = [*census.COMPARED, *census.NOT_COMPARED.split(), *census.POOLING_NOT_COMPARED.split()]
PLACED = [*SERVED, *(name for names in census.REFUSED.values() for name in names)]


@pytest.fixture(scope="module")
def classes():
    """The multimodal classes that import here. A few others need a GPU or another package."""
    found = {}
    for name in registry.ModelRegistry.models.keys() - registry._SPECULATIVE_DECODING_MODELS.keys():
        with suppress(ImportError, AttributeError, NotImplementedError):
            found[name] = registry.ModelRegistry.models[name].load_model_cls()
    return {name: kind for name, kind in found.items() if supports_multimodal(kind)}


def marks_its_language_model(kind):
    bases = (base for base in kind.__mro__ if base is not SupportsMultiModal)
    methods = (each for base in bases for each in vars(base).values() if inspect.isfunction(each))
    used = {name for method in methods for name in inspect.unwrap(method).__code__.co_names}
    return bool(used & {"_mark_language_model", "_mark_composite_model"})


def test_each_architecture_of_vllms_list_is_placed_once():
    assert not registry._MULTIMODAL_MODELS.keys() - {*PLACED}, "place these in census.py"
    assert not {*PLACED} - registry.ModelRegistry.models.keys()
    assert len(PLACED) == len({*PLACED})


def test_vllm_has_no_new_architecture_in_its_other_lists():
    """Only an import tells whether such a class takes media, as the last test here does."""
    others = sorted(registry.ModelRegistry.models.keys() - {*PLACED})
    assert fingerprint({"others": others})[:16] == OTHERS, "run the extended test, then renew this"


@pytest.mark.extended
@pytest.mark.parametrize("architecture", census.COMPARED)
def test_a_compared_architecture_is_that_of_its_checkpoint(architecture, qwen, tmp_path):
    model = census.COMPARED[architecture]
    if model == late_interaction.__name__:
        model, _ = late_interaction(qwen, tmp_path)
    elif model == h2ovl.__name__:
        model = h2ovl(tmp_path)
    elif model not in (SMOLVLM, SMOLVLM2):
        model = build(model, tmp_path)
    args = {"trust_remote_code": architecture == "H2OVLChatModel"}
    loaded = get_model_cls(model_config(Config(model=model, engine={"args": args})))
    assert loaded is registry.ModelRegistry.models[architecture].load_model_cls()


def test_the_compared_architectures_are_those_of_the_parity_tests():
    assert {*census.COMPARED.values()} == {
        *FAMILIES,
        *WITH_SOUND,
        SMOLVLM,
        SMOLVLM2,
        late_interaction.__name__,
        h2ovl.__name__,
    }


def test_the_docs_give_each_state():
    assert census.PAGE.read_text() == census.page(), "run python -m tests.vllm_compat.census"


@pytest.mark.extended
def test_each_class_that_takes_media_is_placed_where_its_code_puts_it(classes):
    def having(trait, names):
        return {name for name in names if name in classes and trait(classes[name])}

    assert not classes.keys() - {*PLACED}, "place these in census.py"
    assert having(is_pooling_model, SERVED) == {"ColQwen3", *census.POOLING_NOT_COMPARED.split()}
    borrowed = having(lambda kind: kind.__module__.endswith(".transformers"), PLACED)
    assert borrowed == {*census.TRANSFORMERS_BACKEND.split()}
    assert not having(lambda kind: getattr(kind, "supports_transcription_only", False), SERVED)
    assert not having(lambda kind: not marks_its_language_model(kind), SERVED)
    assert not having(marks_its_language_model, census.REFUSED[UNMARKED])
