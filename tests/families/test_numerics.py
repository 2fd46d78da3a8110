"""Sinks, windows, float16, and costs that must not grow faster than the job."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fleetlm.hub_kernels.operands import Weight
from fleetlm.hub_kernels.projection import reference as projection
from tests.cases import assert_close, random_ids
from tests.families.oracles import left_padding
from tests.tiny import WITH_EXPERTS, tiny_model


class Operators(TorchDispatchMode):
    """Counts operator calls, and the elements of their largest result."""

    calls = largest = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.calls += 1
        self.largest = max([self.largest, *(leaf.numel() for leaf in tree_leaves(result) if torch.is_tensor(leaf))])
        return result


@pytest.mark.parametrize("name", ["gpt-oss", "openpangu-pro"])
def test_sinks_count_on_every_backend(name):
    ids, mask, results = random_ids(2, 20), left_padding([20, 11]), []
    for attention in ("eager", "sdpa"):
        model = tiny_model(name)
        model.set_attn_implementation(attention)
        sinks = [parameter for key, parameter in model.model.layers[:2].named_parameters() if "sink" in key]
        with torch.enable_grad():
            logits = model(ids, attention_mask=mask).logits
            results.append((logits, torch.autograd.grad(logits[mask.bool()].square().sum(), sinks)))
    assert all(gradient.abs().max() > 0.1 for gradient in results[0][1])
    assert_close(*results)


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("gpt-oss", "sliding_window"),
        ("mistral3", "sliding_window"),
        ("openpangu-embedded", "interleaved_sliding_window"),
    ],
)
def test_a_window_covers_exactly_its_size(name, key):
    model = tiny_model(name, num_hidden_layers=1, **{key: 8})
    ids = random_ids(1, 20).repeat(3, 1)
    ids[1, -8], ids[2, -9] = 240, 240
    for logits in (model(ids).logits, model(ids[:, -1:], cache=model(ids[:, :-1]).cache).logits):
        assert (logits[1, -1] - logits[0, -1]).abs().max() > 1e-2
        assert_close(logits[2, -1], logits[0, -1], 1e-5)


def test_long_inputs_need_no_squared_matrix(model):
    largest = []
    for length in (512, 2048):
        with Operators() as operators:
            model(random_ids(1, length), attention_mask=left_padding([length, length - 3])[1:], logits_to_keep=2)
        largest.append(operators.largest)
    assert largest[1] <= 4.1 * largest[0]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_follows_float32(model, dtype):
    ids = random_ids(2, 12)
    expected = model(ids).logits
    first = model.to(dtype)(ids[:, :11])
    logits = torch.cat([first.logits, model(ids[:, 11:], cache=first.cache).logits], dim=1)
    # The median passes over tokens whose routing flips.
    assert (logits - expected).abs().median() < 8 * torch.finfo(dtype).eps


def test_float16_never_overflows_quietly(name, model):
    model.half().get_input_embeddings().weight.fill_(40000)
    block = model.text_stack.layers[0]
    if name in ("openpangu-ultra", "openpangu-pro"):
        block.post_attention_layernorm.weight.fill_(60000)
    else:
        (block.linear_attn.out_proj if name == "mobius" else block.self_attn.o_proj).weight.mul_(60000)
    for call in (model, lambda ids: model.generate(ids, max_new_tokens=2)):
        with pytest.raises(FloatingPointError, match="bfloat16"):
            call(random_ids(1, 6))


@pytest.mark.parametrize("columns", [1, 64])
@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_more_experts_do_not_multiply_operator_calls(name, columns):
    key = {"gpt-oss": "num_local_experts", "openpangu-ultra": "num_routed_experts"}.get(name, "num_experts")
    calls = []
    for experts in (8, 256):
        model = tiny_model(name, **{key: experts})
        with Operators() as operators:
            model(random_ids(1, columns))
        calls.append(operators.calls)
    assert calls[1] <= 1.1 * calls[0]


@pytest.mark.parametrize("shape", [(520,), (2, 3, 520)])
def test_a_product_by_strips_equals_the_whole_one(shape, monkeypatch, no_grad):
    monkeypatch.setattr(projection, "_has_slow_mkl", lambda: True)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    x, matrix, bias = torch.randn(shape), torch.randn(300, 520), torch.randn(300)
    expected = torch.nn.functional.linear(x.double(), matrix.double(), bias.double())
    monkeypatch.delattr(torch.nn.functional, "linear")
    assert_close(projection.linear_reference(x, Weight(matrix, bias)), expected.float(), 1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_widened_products_round_once(dtype, monkeypatch, no_grad):
    monkeypatch.setattr(projection, "_has_slow_halves", lambda: True)
    monkeypatch.setattr(projection, "WIDENED_WEIGHTS", 8 * 50)
    generator = torch.Generator().manual_seed(0)
    x, matrix, bias = (torch.randn(shape, generator=generator).to(dtype) for shape in ((2, 9, 50), (21, 50), (21,)))
    out, exact = projection.linear_reference(x, Weight(matrix, bias)), x.double() @ matrix.double().T + bias.double()
    assert out.dtype == dtype
    assert ((out - exact).abs() <= torch.finfo(dtype).eps / 2 * exact.abs() + 1e-5).all()
