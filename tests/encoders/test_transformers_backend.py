import pytest
import torch
from safetensors.torch import save_file

from raypool import ConfigError, Media
from raypool.encoders.runner import BatchRunner
from raypool.encoders.transformers_backend import TransformersBackend
from tests.support.backends import resolved
from tests.support.prompts import picture
from tests.support.servers import SMOLVLM, TEXT_MODEL, TILED
from tests.support.towers import FAMILIES, save


def start(folder, width=48, **options):
    options = {"model": str(folder), "projector": str(folder / "projector.safetensors"), **options}
    encoder = {"backend": "transformers", "options": options, "graphs": "off"}
    return BatchRunner(resolved(width=width, encoder=encoder)).backend


@pytest.mark.parametrize("options", [{}, {"layer": -2, "drop_cls": True}], ids=["last", "inner"])
@pytest.mark.parametrize("family", FAMILIES)
def test_rows_are_the_projected_hidden_states(family, options, tmp_path):
    model, processor, projector = save(family, tmp_path)
    backend, media = start(tmp_path, **options), [Media(picture(1)), Media(picture(2, (90, 200)))]
    prepared = [backend.preprocess(one) for one in media]

    rows = backend.forward_batch([one.item for one in prepared], None)

    inputs = processor([one.image() for one in media], return_tensors="pt")
    output = model(**inputs, output_hidden_states=True)
    states = output.hidden_states[-2][:, -16:] if options else output.last_hidden_state
    torch.testing.assert_close(torch.stack(rows).cpu(), projector(states), atol=1e-4, rtol=1e-4)
    assert [one.cost for one in prepared] == [states.shape[1]] * 2


def test_a_projector_of_the_wrong_width_fails_at_start_up(tmp_path):
    save("vit", tmp_path)
    with pytest.raises(ConfigError, match="width 48, but none takes 576"):
        start(tmp_path, width=576)
    save_file(torch.nn.Linear(7, 48).state_dict(), tmp_path / "projector.safetensors")
    with pytest.raises(ConfigError, match=r"takes embeddings of width 7, but .* gives 32"):
        start(tmp_path)


def test_processor_settings_are_applied_or_refused(tmp_path):
    save("dinov2", tmp_path)

    def backend(**processor):
        return TransformersBackend(str(tmp_path), processor=processor)

    assert backend(images_kwargs={"crop_size": {"height": 16, "width": 24}}).tile_shape == (
        3,
        16,
        24,
    )
    with pytest.raises(ConfigError, match="did you mean 'crop_size'"):
        backend(crop_sise=16).build("")
    with pytest.raises(ConfigError, match="one fixed size"):
        backend(do_center_crop=False).build("")


@pytest.mark.slow
def test_a_model_without_such_a_tower_is_refused():
    with pytest.raises(ConfigError, match=r"is llama; see encoder\.options\.model"):
        BatchRunner(resolved(TEXT_MODEL, encoder={"backend": "transformers"}))


@pytest.mark.slow
def test_a_tiled_smolvlm_image_has_the_span_and_pixels_that_vllm_gives_it():
    import pickle
    from dataclasses import replace

    from raypool.encoders.registry import create_backend

    def preprocessed(backend):
        pool = resolved(SMOLVLM, encoder={"backend": backend}, processor=TILED)
        # By default, vLLM leaves the normalizing to its tower.
        config = pool.config.with_engine_args(mm_device_do_normalize=False)
        return create_backend(replace(pool, config=config)).preprocess(
            Media(picture(1, (480, 200)))
        )

    ours, theirs = map(preprocessed, ("transformers", "vllm"))
    _, (update,) = pickle.loads(theirs.expansion)
    assert (ours.cost, ours.tokens) == (3 * 64, update.content.full)
    assert ours.item.equal(theirs.item["pixel_values"].data)
