"""SmolLM2, a trained Llama from the Hub, against stock Transformers in float32."""

from importlib import import_module

import pytest
import torch
import transformers

from fleetlm.conversion_scripts import tensors
from tests.cases import assert_close
from tests.smollm import SMOLLM, converted_smollm

MESSAGES = [{"role": "user", "content": "What is the capital of France?"}]
NEW_TOKENS = 10
CHUNK_VALUES = tensors.CHUNK_VALUES


@pytest.fixture
def converted(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(tensors, "CHUNK_VALUES", CHUNK_VALUES)
    return lambda to: converted_smollm(tmp_path_factory.getbasetemp(), to)


@pytest.fixture(scope="module")
@torch.no_grad()
def stock():
    """(prompt ids, their logits, the greedy ids that follow, those as text)."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    model = transformers.LlamaForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32, use_kernels=False)
    inputs = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_tensors="pt")
    ids = inputs["input_ids"]
    greedy = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)[:, ids.shape[1] :]
    return ids, model(ids).logits, greedy, tokenizer.decode(greedy[0], skip_special_tokens=True)


@pytest.mark.parametrize("to", ["minicpm", "openpangu"])
def test_logits_and_pipeline_text(to, converted, stock):
    ids, logits, _, text = stock
    generate = transformers.pipeline("text-generation", str(converted(to)), dtype=torch.float32, device="cpu")
    assert type(generate.model).__module__.startswith("fleetlm.")
    assert_close(generate.model(ids).logits, logits, 1e-3)
    answer = generate(MESSAGES, max_new_tokens=NEW_TOKENS, do_sample=False)[0]["generated_text"][-1]["content"]
    assert answer == text and "Paris" in text


def test_inspect_takes_a_name_on_the_hub(command):
    status, out, _ = command("inspect", SMOLLM)
    assert status == 0 and "Llama" in out and "134,515,008" in out


def test_chat_streams_the_same_text(converted, stock, command):
    options = ("--max-new-tokens", NEW_TOKENS, "--temperature", 0, "--dtype", "float32")
    status, out, err = command("chat", converted("minicpm"), "--prompt", MESSAGES[0]["content"], *options)
    assert (status, out) == (0, stock[3] + "\n") and "tokens/s" in err


def test_decoding_through_the_kernels(converted, stock, kernel_device, monkeypatch):
    """The prompt goes through the plain path, which spares the interpreter all but the decode steps."""
    if kernel_device.type == "cpu":
        # The interpreter pays per tile, and would take minutes a token with the usual ones.
        names = ("projection.kernel", "projection.plan", "products")
        kernel, plan, products = (import_module(f"fleetlm.hub_kernels.{name}") for name in names)
        monkeypatch.setattr(plan, "vector_tiling", lambda *_: products.Tiling(512, 1024))
        monkeypatch.setattr(kernel, "plan_projection", plan.plan_projection.__wrapped__)
    ids, logits, greedy = (tensor.to(kernel_device) for tensor in stock[:3])
    model = transformers.AutoModelForCausalLM.from_pretrained(converted("minicpm"), dtype=torch.float32).to(
        kernel_device
    )
    with monkeypatch.context() as plain:
        plain.setenv("FLEETLM_KERNELS", "torch")
        cache = model(ids[:, :-1], use_cache=True).cache
    options = {"max_new_tokens": 2, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    outputs = model.generate(ids, attention_mask=torch.ones_like(ids), cache=cache, **options)
    assert_close(outputs.logits[0], logits[:, -1], 1e-3)
    assert torch.equal(outputs.sequences[:, ids.shape[1] :], greedy[:, :2])
