"""What a front end makes of a request's own settings, on pools that the other tests do not have."""

import pytest

from raypool import BadRequestError, Config
from raypool.encoders.registry import resolve
from raypool.frontend.context import new_request
from raypool.frontend.vllm.layer import OpenAILayer
from raypool.protocol.encoder import EncoderInfo
from raypool.protocol.engine import EngineInfo, Generation
from raypool.protocol.pool import PoolInfo

pytestmark = pytest.mark.slow

TOKEN_IDS = {"kv_transfer_params": {"prompt_token_ids": [5, 6]}}


@pytest.fixture
def layer_with(qwen):
    def layer_with(**args):
        resolved = resolve(Config(model=qwen, engine={"args": args}))
        encoder, engine = EncoderInfo((), None, None, 8), EngineInfo(256, 64, 4, 8, 0, 0, 64)
        layers.append(OpenAILayer(PoolInfo(resolved, encoder, engine)))
        return layers[-1]

    layers = []
    yield layer_with
    for layer in layers:
        layer.prompts.close()


def test_a_requests_video_options_are_merged_with_the_pools_as_in_vllm(layer_with):
    pools = {"num_frames": 4, "frame_recovery": True}
    prompts = layer_with(media_io_kwargs={"video": pools}).prompts

    def decoding(**asked):
        return prompts.options(None, {"video": asked})["video"].decoding

    assert decoding(fps=1) == {"fps": 1, "frame_recovery": True}
    assert decoding(num_frames=4) == {}  # so it shares the key of a request without options


def test_a_prompts_token_ids_need_their_flag_or_a_kv_connector(layer_with):
    with pytest.raises(BadRequestError, match="kv_transfer_params cannot be set"):
        layer_with().screen(TOKEN_IDS)
    assert layer_with(enable_prompt_token_ids=True).screen(TOKEN_IDS) == TOKEN_IDS

    connector = {"kv_connector": "NixlConnector", "kv_role": "kv_consumer"}
    layer = layer_with(kv_transfer_config=connector)
    assert layer.screen(TOKEN_IDS) == TOKEN_IDS and layer.args.enable_prompt_token_ids


def test_a_prompt_with_a_span_or_a_marker_and_no_media_is_not_admitted(layer_with):
    prompts = layer_with().prompts

    def admit(text):
        token_ids = prompts.renderer.get_tokenizer().encode(text)
        prompts.admit(Generation("id", {"prompt_token_ids": token_ids}, None, {}), {})

    for token in ("<|image_pad|>", "<|video_pad|>"):
        admit(f"The model sampled {token} here")
        for span in (token * 4, f"<|vision_start|>{token}<|vision_end|>"):
            with pytest.raises(BadRequestError, match="but none came with them"):
                admit(f"See{span}")


def test_a_parameter_of_a_chat_in_python_is_honoured_or_named(layer_with):
    layer, messages = layer_with(), [{"role": "user", "content": "Hi"}]
    refused = {
        "max_new_tokens": "did you mean 'max_tokens'",
        "temprature": "did you mean 'temperature'",
        "sampling_params": "pass its fields as keywords",
        "functions": "is not a field",
    }
    with new_request():
        request = layer.chat_request(messages, {"top_k": 2, "store": False, "audio": None})
        assert request.top_k == 2
        for name, hint in refused.items():
            with pytest.raises(BadRequestError, match=f"^{name} .*{hint}"):
                layer.chat_request(messages, {name: 2})
