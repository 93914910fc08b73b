"""What is off without vLLM's switches, of which this server has none."""

import pytest

from tests.end_to_end.faults.conftest import new_image
from tests.support.prompts import user
from tests.support.wire import refusal

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("route", "switch"),
    [
        ("/abort_requests", "VLLM_SERVER_DEV_MODE=1"),
        ("/reset_prefix_cache", "VLLM_SERVER_DEV_MODE=1"),
        ("/reset_mm_cache", "VLLM_SERVER_DEV_MODE=1"),
        ("/reset_encoder_cache", "VLLM_SERVER_DEV_MODE=1"),
        ("/pause", "VLLM_SERVER_DEV_MODE=1"),
        ("/engines/1/collective_rpc", "VLLM_SERVER_DEV_MODE=1"),
        ("/v1/load_lora_adapter", "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"),
        ("/inference/v1/abort_requests", "--enable-scale-out"),
    ],
)
def test_a_route_that_is_off_names_its_switch(server, route, switch):
    assert switch in refusal(server.http.post(route, json={"request_ids": ["a"]}), 404)


@pytest.mark.parametrize(
    "fields",
    [
        {"mm_processor_kwargs": {"max_pixels": 4096}},
        {"media_io_kwargs": {"image": {"rgba_background_color": [0, 0, 0]}}},
    ],
)
def test_a_requests_own_processing_options_need_trust(server, fields):
    assert "--trust-request-mm-kwargs" in refusal(server.post([user(new_image(0))], **fields))
