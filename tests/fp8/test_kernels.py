"""FP8 models through the Triton kernels, against their decoded values on the plain path."""

import pytest
import torch

from fleetlm.hub_kernels.backend import recorded_choices
from fleetlm.hub_kernels.operands import Weight
from fleetlm.hub_kernels.projection.op import project, project_onto
from fleetlm.hub_kernels.unpack import op as unpack_op
from fleetlm.modeling.generation import capture
from tests.cases import assert_close, model_class, random_ids
from tests.conversion.folders import load
from tests.fp8.checkpoints import PARTIAL, decode, encode


def packed_matrix(shape, block, device):
    generator = torch.Generator().manual_seed(0)
    numbers, scales = encode(torch.randn(shape, generator=generator) / 10, block, generator, torch.float32)
    weight = Weight(numbers.view(torch.uint8).to(device), None, scales.to(device), block)
    return weight, decode(numbers, scales, block).to(device)


@pytest.mark.parametrize(
    ("case", "block"), [("minicpm-dense", PARTIAL), ("minicpm-moe", PARTIAL), ("gpt-oss-bf16", (32, 16))]
)
def test_prompt_and_step(case, block, folders, kernel_device, monkeypatch, no_grad):
    ids, results = random_ids(1, 71, device=kernel_device), []
    for folder, backend in zip(folders(case, block=block), ("triton", "torch"), strict=True):
        monkeypatch.setenv("FLEETLM_KERNELS", backend)
        model = model_class(case).from_pretrained(folder, dtype=torch.float32, num_hidden_layers=1).to(kernel_device)
        prompt = model(ids[:, :70])
        results.append(torch.cat([prompt.logits, model(ids[:, 70:], cache=prompt.cache).logits], dim=1))
    assert_close(*results, 1e-3)


@pytest.mark.parametrize("block", [(128, 128), (24, 16)])
def test_many_tokens_unpack_in_a_kernel_in_both_passes(block, kernel_device):
    weight, values = packed_matrix((150, 300), block, kernel_device)
    x, residual = (torch.randn(130, width, device=kernel_device, requires_grad=True) for width in (300, 150))
    with recorded_choices() as choices:
        out = project_onto(residual, x, weight, 0.5)
        with torch.no_grad():
            inferred = project_onto(residual, x, weight, 0.5)
    expected = residual + 0.5 * x @ values.T
    assert choices == {"unpack": "triton"}
    assert_close(out, expected)
    assert_close(inferred, expected)
    assert_close(*(torch.autograd.grad(y.square().mean() * 100, x)[0] for y in (out, expected)))


def test_older_gpus_are_told_why(kernel_device, monkeypatch):
    weight, _ = packed_matrix((32, 32), (16, 16), kernel_device)
    monkeypatch.setattr(unpack_op, "_converts_fp8", lambda device: False)
    for tokens in (1, 70):
        with pytest.raises(RuntimeError, match=r"compute capability 8\.9"):
            project(torch.ones(tokens, 32, device=kernel_device), [weight])


def test_nothing_in_the_modules_rules_out_a_graph(folders, monkeypatch):
    monkeypatch.setattr(capture, "device_obstacle", lambda *_: None)
    model = load(folders("mobius-mtp")[0])
    before = capture.fingerprint(model)
    assert capture.capture_obstacle(model) is None
    assert capture.fingerprint(model.dequantize()) != before


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("case", ["minicpm-dense", "minicpm-moe", "mobius-mtp", "openpangu-ultra"])
def test_captured_decoding(case, folders):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("FP8 kernels need compute capability 8.9")
    model, wide = (load(folder).cuda() for folder in folders(case))
    ids = random_ids(2, 9, device="cuda")
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 12, "do_sample": False}
    assert torch.equal(model.generate(ids, **options), wide.generate(ids, **options))
    assert model.kernel_report()["decoding"] == "captured"
