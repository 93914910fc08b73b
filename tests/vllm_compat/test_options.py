"""The options of `vllm serve`, and the values of others, that a pool cannot take."""

import pytest

from raypool import Config, ConfigError
from raypool.vllm_compat.args import serve_args


def parse(**args):
    return serve_args(Config(model="m", engine={"args": args}))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"weight_transfer_config": {"backend": "inproc"}}, "inproc needs .* trainer's process"),
        ({"model_share_config": {"peers": []}}, "none can copy a peer's weights"),
        ({"load_format": "model_share"}, "none can copy a peer's weights"),
        ({"enable_prefill_hold": True}, "engines are independent"),
        ({"aux_output_config": {"object_key_prefix": "a"}}, "object_key_prefix: each start"),
        ({"media_io_kwargs": {"audio": {"max_filesize_mb": 1}}}, "set media.max_clip_size"),
    ],
)
def test_it_is_refused_by_name(args, message):
    with pytest.raises(ConfigError, match=rf"^engine\.args\.{next(iter(args))}.*{message}"):
        parse(**args)


def test_other_values_of_those_options_pass():
    args = parse(
        weight_transfer_config={"backend": "ipc"},
        load_format="safetensors",
        enable_prefill_hold=False,
        aux_output_config={"compact_layers": True},
        media_io_kwargs={"audio": {"audio_backend": "pyav"}},
    )
    assert (args.weight_transfer_config.backend, args.load_format) == ("ipc", "safetensors")
    assert args.aux_output_config.compact_layers and args.media_io_kwargs["audio"]
