import os

import pytest

from raypool import Config, ConfigError
from raypool.encoders.registry import resolve
from raypool.protocol import keys
from raypool.protocol.keys import file_key
from raypool.vllm_compat import identity
from raypool.vllm_compat.args import serve_args
from tests.support.servers import ONE_TILE, SMOLVLM, TILED


def config(model=SMOLVLM, processor=ONE_TILE, **args):
    return Config(model=model, processor=processor, engine={"args": args})


def encoder_fingerprint(config):
    return keys.encoder_fingerprint(identity.identify(config))


def test_values_mean_what_they_mean_to_vllm_serve():
    args = serve_args(
        config(
            max_model_len="2k",
            enable_prefix_caching=False,
            served_model_name=["a", "b"],
            limit_mm_per_prompt={"image": 3},
            enforce_eager=False,
        )
    )
    assert (args.max_model_len, args.served_model_name) == (2000, ["a", "b"])
    assert args.enable_prefix_caching is args.enforce_eager is False
    assert args.limit_mm_per_prompt == {"image": 3}


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"max_model_length": 5}, "max_model_length: not an option.*did you mean 'max_model_len'"),
        ({"dtype": "float31"}, "--dtype: invalid choice: 'float31'.*did you mean 'float32'"),
        ({"max_num_seqs": "many"}, "--max-num-seqs: invalid"),
        ({"ssl_cert_reqs": 2}, "ssl_cert_reqs: raypool's HTTP server does not"),
        ({"data_parallel_rank": 0}, "use `engine.replicas`"),
        ({"default_mm_loras": {"image": "/x"}}, "default_mm_loras: a request must name"),
        ({"lora_modules": ["a=/x"]}, "lora_modules: it needs enable_lora"),
        ({"lora_modules": [{"name": "a"}]}, "lora_modules takes NAME=PATH"),
        ({"weight_transfer_config": {"backend": "sharded_rdt"}}, "sharded_rdt needs"),
    ],
)
def test_a_bad_option_is_named(args, message):
    with pytest.raises(ConfigError, match=message):
        serve_args(config(**args))


def test_one_file_has_a_key_for_each_processor_setting_dtype_and_revision():
    base = {"dtype": "float32", "revision": "a" * 40}
    configs = [
        config(**base),
        config(processor=TILED, **base),
        config(**base | {"dtype": "bfloat16"}),
        config(**base | {"revision": "b" * 40}),
    ]
    assert len({file_key(encoder_fingerprint(each), b"file") for each in configs}) == len(configs)
    assert encoder_fingerprint(config(**base, max_num_seqs=3)) == encoder_fingerprint(configs[0])


def test_an_upgrade_keeps_the_keys_and_renews_the_compiled_tower(monkeypatch):
    pinned = config(dtype="float32", revision="a" * 40)
    compiled = identity.weights_fingerprint(pinned)
    released = "3-5686333d661f31913ece4ee1bedd71413a3f0ebae94eb542838ffda391da6564"
    assert encoder_fingerprint(pinned) == released
    monkeypatch.setattr(identity, "version", lambda library: "99.0.0")
    assert encoder_fingerprint(pinned) == released
    assert identity.weights_fingerprint(pinned) != compiled


def test_a_backends_options_are_stored_only_as_hashes():
    def settings(token):
        encoder = {"backend": "mine:Backend", "options": {"token": token}}
        return identity.identify(Config(model=SMOLVLM, encoder=encoder)).settings

    assert "secret" not in str(settings("secret")) and settings("secret") != settings("other")


def test_new_weights_in_a_folder_change_the_fingerprint(tmp_path):
    (weights := tmp_path / "model.safetensors").write_bytes(b"old")
    before = encoder_fingerprint(config(str(tmp_path)))
    weights.write_bytes(b"new")
    os.utime(weights, (1, 1))
    assert encoder_fingerprint(config(str(tmp_path))) != before


def test_a_folder_is_known_by_its_content_wherever_and_whenever_it_was_written(tmp_path):
    for time, folder in enumerate(folders := [tmp_path / "a", tmp_path / "b"]):
        folder.mkdir()
        (folder / "model.safetensors").write_bytes(bytes(17 << 20))
        (folder / "trainer_state.json").write_text(str(time))
        os.utime(folder / "model.safetensors", (time, time))
    configs = [config(str(folder)) for folder in folders]
    assert len({*map(encoder_fingerprint, configs)}) == 1

    (folders[1] / "model.safetensors").write_bytes(b"x" * (17 << 20))
    os.utime(folders[1] / "model.safetensors", (1, 1))  # so its size and time are as before
    assert len({*map(encoder_fingerprint, configs)}) == 2


@pytest.mark.slow
def test_pinning_names_the_dtype_and_the_commit():
    args = resolve(config()).config.engine.args
    assert args["dtype"] == "float32"
    assert len(bytes.fromhex(args["revision"])) == 20


def test_media_io_kwargs_enter_the_fingerprint_only_where_they_change_pixels():
    def fingerprint(**io):
        return encoder_fingerprint(config(media_io_kwargs=io))

    plain = encoder_fingerprint(config())
    assert fingerprint(video={"fps": 1}, image={"rgba_background_color": [255] * 3}) == plain
    assert fingerprint(image={"rgba_background_color": [0, 0, 0]}) != plain
    with pytest.raises(ConfigError, match=r"engine\.args\.media_io_kwargs\.image\.image_backend"):
        fingerprint(image={"image_backend": "torchcodec"})
