"""One way in: the Auto classes and the chat pipeline take every family, and FLUX.2 takes our encoder."""

import diffusers
import pytest
import torch
import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

import fleetlm
from tests.cases import REFERENCE, assert_close, load_expected, load_model, random_ids
from tests.families.oracles import left_padding
from tests.families.processors import tiny_processor, tiny_tokenizer
from tests.tiny import tiny_model


@pytest.fixture
def overridden(monkeypatch):
    """`override_builtin` for one test."""
    auto_classes = fleetlm.Mistral3Config.auto_classes
    for mapping in [CONFIG_MAPPING, *(getattr(transformers, auto)._model_mapping for auto in auto_classes)]:
        monkeypatch.setattr(mapping, "_extra_content", dict(mapping._extra_content))
    fleetlm.override_builtin()


@pytest.mark.parametrize("case", ["gpt-oss-bf16", "mistral3-image"])
def test_stock_classes_are_untouched_until_overridden(case, request):
    auto = transformers.AutoModelForCausalLM if case == "gpt-oss-bf16" else transformers.AutoModelForImageTextToText
    inputs, expected = load_expected(case)
    ours = load_model(case)
    stock = auto.from_pretrained(REFERENCE / case, dtype=torch.float32, use_kernels=False)
    request.getfixturevalue("overridden")
    replaced = auto.from_pretrained(REFERENCE / case, dtype=torch.float32)
    assert (type(stock), type(replaced)) == (getattr(transformers, type(ours).__name__), type(ours))
    assert type(transformers.AutoModel.from_pretrained(REFERENCE / case)) is ours.base_class
    for model in (stock, replaced):
        assert_close(model(**inputs).logits, expected["logits"], 1e-3)


@pytest.mark.usefixtures("overridden")
def test_the_chat_pipeline(model, tmp_path, transformers_log):
    tokenizer = tiny_tokenizer()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    pipeline = transformers.pipeline("text-generation", model=str(tmp_path), device="cpu")
    assert type(pipeline.model) is type(model)

    chats = [[{"role": "user", "content": text}] for text in ("w20 w21 w22 w23 w24", "w30")]
    for chat, (answer,) in zip(chats, pipeline(chats, batch_size=2, max_new_tokens=6, do_sample=False), strict=True):
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        expected = tokenizer.decode(model.generate(**inputs, max_new_tokens=6)[0, -6:], skip_special_tokens=True)
        assert answer["generated_text"][-1]["content"].split() == expected.split()
    assert [message for message in transformers_log if "not supported" in message] == []


@pytest.fixture(scope="module")
def encoder_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    tiny_model("mistral3", num_hidden_layers=32).save_pretrained(folder)
    return folder


def flux_pipeline(encoder, padding_side):
    torch.manual_seed(0)
    transformer = diffusers.Flux2Transformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=3 * 32,
        axes_dims_rope=[4, 4, 4, 4],
    )
    blocks = {"down_block_types": ["DownEncoderBlock2D"], "up_block_types": ["UpDecoderBlock2D"]}
    vae = diffusers.AutoencoderKLFlux2(block_out_channels=[4], latent_channels=1, norm_num_groups=1, **blocks)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipeline = diffusers.Flux2Pipeline(scheduler, vae, encoder, tiny_processor("mistral3", padding_side), transformer)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


@pytest.mark.parametrize("padding_side", ["left", "right"])
def test_flux2_gets_the_stock_encoders_conditioning(encoder_folder, padding_side):
    def run(encoder):
        pipeline, prompts = flux_pipeline(encoder, padding_side), ["w20 w21 w22 w23", "w30"]
        options = {"height": 8, "width": 8, "num_inference_steps": 1, "output_type": "pt", "max_sequence_length": 64}
        image = pipeline(prompt=prompts, generator=torch.Generator().manual_seed(0), **options).images
        return pipeline.encode_prompt(prompts, max_sequence_length=64)[0], image

    expected = run(transformers.Mistral3ForConditionalGeneration.from_pretrained(encoder_folder, use_kernels=False))
    assert expected[0].shape == (2, 64, 3 * 32)
    for options in ({}, {"encoder_layers": 30}, {"encoder_layers": 30, "attn_implementation": "eager"}):
        assert_close(
            run(fleetlm.Mistral3ForConditionalGeneration.from_pretrained(encoder_folder, **options)), expected, 1e-3
        )


@pytest.mark.parametrize("kind", [fleetlm.Mistral3ForConditionalGeneration, fleetlm.Mistral3Model])
def test_the_encoder_holds_only_the_layers_that_it_needs(encoder_folder, kind, tmp_path, transformers_log):
    encoder = kind.from_pretrained(encoder_folder, encoder_layers=30)
    assert transformers_log == []
    parts = {key.removeprefix("model.").split(".self_attn")[0] for key in encoder.state_dict() if "mlp" not in key}
    parts = {part for part in parts if "layernorm" not in part}
    assert parts == {"language_model.embed_tokens.weight", *(f"language_model.layers.{i}" for i in range(30))}

    inputs = {"input_ids": random_ids(2, 9), "attention_mask": left_padding([9, 4]), "output_hidden_states": [10, 30]}
    expected = kind.from_pretrained(encoder_folder)(**inputs).hidden_states[30]
    encoder.save_pretrained(tmp_path)
    for model in (encoder, kind.from_pretrained(tmp_path)):
        outputs = model(**inputs)
        assert "logits" not in outputs
        assert_close(outputs.hidden_states[30], expected)


def test_the_encoder_says_what_it_cannot_do():
    encoder = tiny_model("mistral3", encoder_layers=1)
    for call in (
        lambda: encoder.generate(random_ids(1, 3), max_new_tokens=1),
        lambda: encoder(random_ids(1, 3), pixel_values=torch.zeros(1, 3, 8, 8)),
        lambda: encoder(random_ids(1, 3), labels=random_ids(1, 3)),
        lambda: tiny_model("mistral3", encoder_layers=2),
    ):
        with pytest.raises(ValueError, match="`encoder_layers`"):
            call()
