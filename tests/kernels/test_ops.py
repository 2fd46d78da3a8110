"""Each kernel against its reference, on odd sizes."""

import pytest
import torch

from fleetlm.hub_kernels.activation.op import activate
from fleetlm.hub_kernels.experts.op import route_to_experts, routed_experts
from fleetlm.hub_kernels.norm.op import rms_norm
from fleetlm.hub_kernels.operands import Activation, ExpertWeights, Norm, Rotation, Routing, SharedExpert, Weight
from fleetlm.hub_kernels.projection.op import project, project_gated, project_onto
from fleetlm.hub_kernels.rotary.op import rotary_tables, rotate
from fleetlm.hub_kernels.routing.op import route

ACTIVATIONS = [
    Activation("silu"),
    Activation("gelu"),
    Activation("relu"),
    Activation("fatrelu", 0.3),
    Activation("clamped_swiglu", 0.8, 1.702),
]


def random_weight(randn, shape, kind="dense", bias=False):
    values, biases = randn(*shape) / shape[-1] ** 0.5, randn(*shape[:-1]) if bias else None
    if kind == "dense":
        return Weight(values, biases)
    if kind == "transposed":
        return Weight(values.mT.contiguous().mT, biases)
    if kind == "mxfp4":
        codes = (randn(*shape[:-1], shape[-1] // 2).float() * 1e4).long().to(torch.uint8)
        return Weight(codes, biases, (randn(*shape[:-1], shape[-1] // 32) + 122).to(torch.uint8))
    scales = randn(*shape[:-2], -(-shape[-2] // 16), -(-shape[-1] // 32)).float().abs() / 8 + 0.01
    return Weight((values * 8).to(torch.float8_e4m3fn).view(torch.uint8), biases, scales, (16, 32))


@pytest.mark.parametrize("offset", [0.0, 1.0])
def test_norm(check, randn, offset):
    check(rms_norm, randn(3, 2, 100)[..., :77], Norm(randn(77), 1e-3, offset))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activation(check, randn, activation):
    check(activate, randn(3, 2100), randn(3, 2100), activation)


@pytest.mark.parametrize(("start", "pairs", "interleaved"), [(0, 12, False), (0, 3, False), (10, 7, True)])
def test_rotary(check, randn, start, pairs, interleaved):
    positions = (randn(5, pairs).abs() * 500).long()
    check(rotary_tables, positions[:, :1], randn(pairs).float().abs() / 4, 1.2)
    cos, sin = check(rotary_tables, positions, randn(pairs).float().abs() / 4, 1.0)
    for norm in (None, Norm(randn(24), 1e-5, 1.0)):
        check(rotate, randn(5, 6, 24)[:, ::2], Rotation(cos, sin, start, interleaved), norm)


@pytest.mark.parametrize("kind", ["dense", "fp8"])
@pytest.mark.parametrize("tokens", [1, 3, 19, 101])
def test_projections(check, randn, tokens, kind):
    x, norm = randn(tokens, 200), Norm(randn(200), 1e-5, 1.0)
    weights = [random_weight(randn, (rows, 200), kind, bias=rows > 1) for rows in (70, 1, 33)]

    def joined(*arguments):  # A lone result may be near zero, and then has no relative accuracy.
        return torch.cat(project(*arguments), dim=-1)

    check(joined, x, weights, norm)
    check(joined, x, [weights[0], random_weight(randn, (5, 200), bias=True), *weights[1:]], norm)
    check(project_onto, randn(tokens, 70), x, weights[0], 0.3)
    check(project_gated, x, weights[0], random_weight(randn, (70, 200), kind), ACTIVATIONS[4], norm)


@pytest.mark.parametrize("kind", ["dense", "fp8"])
def test_projection_split_along_its_columns(check, randn, kind):
    check(project_onto, randn(3, 70), randn(3, 2200), random_weight(randn, (70, 2200), kind, bias=True), 0.3)


def test_projections_of_many_tokens(check, randn, monkeypatch):
    from fleetlm.hub_kernels.projection import wide_kernel

    monkeypatch.setattr(wide_kernel, "MIN_WAVES", 0)
    monkeypatch.setattr(wide_kernel, "MIN_FILL", 0)
    monkeypatch.setattr(wide_kernel, "BAND", 2)
    x, (gate, up) = randn(3, 101, 200), (random_weight(randn, (150, 200)) for _ in range(2))
    assert wide_kernel.suits_wide(x, (gate, up)) or (x.is_cuda and randn.dtype == torch.float32)
    check(project_gated, x, gate, up, ACTIVATIONS[0], Norm(randn(200), 1e-5))
    check(project_onto, randn(3, 101, 150), x, gate, 0.3)


@pytest.mark.parametrize("routing", [Routing(3), Routing(5, True, True, 2.5), Routing(1, True, False)])
def test_routing(check, randn, routing):
    # Distinct even in 16 bits, since the reference breaks ties as it likes.
    logits = (randn(4, 37).float().argsort(-1) / 8 - 2).to(randn(1).dtype)
    check(route, logits, routing, randn(37).float() if routing.sigmoid else None)


@pytest.mark.parametrize(("most_scanned", "tokens"), [(0, 700), (1 << 20, 700), (1 << 20, 90)])
def test_grouping_puts_each_pair_in_a_tile_of_its_expert(kernel_device, monkeypatch, most_scanned, tokens):
    from fleetlm.hub_kernels.experts import grouping

    monkeypatch.setattr(grouping, "MAX_SCANNED", most_scanned)
    ids = torch.randint(7, (tokens, 2), generator=torch.Generator().manual_seed(0)).clamp(max=4) * 2
    groups = grouping.group_pairs(ids.to(kernel_device), 10)
    pairs, experts = groups.pairs[: int(groups.used)].cpu(), groups.experts[: int(groups.used)].cpu()
    assert torch.equal(pairs[pairs >= 0].long(), ids.flatten().argsort(stable=True))
    assert torch.equal(ids.flatten()[pairs[pairs >= 0]], experts[:, None].expand_as(pairs)[pairs >= 0].long())


@pytest.mark.parametrize("kind", ["dense", "transposed", "mxfp4", "fp8"])
@pytest.mark.parametrize("tokens", [1, 4, 21, 330])
def test_experts(check, randn, tokens, kind):
    count, width, inner = 5, 96 if tokens < 100 else 192, 160 if kind == "mxfp4" else 80
    is_gpt_oss = kind in ("transposed", "mxfp4")
    gate_up, down = (random_weight(randn, (count, *s), kind, is_gpt_oss) for s in ((2 * inner, width), (width, inner)))
    experts = ExpertWeights(gate_up, down, ACTIVATIONS[4 if is_gpt_oss else 0], interleaved=is_gpt_oss)
    shared = None
    if not is_gpt_oss:
        matrices = [random_weight(randn, shape, kind) for shape in ((inner, width), (inner, width), (width, inner))]
        shared = SharedExpert(*matrices, randn(tokens, 1))
    weights, ids = randn(tokens, count).float().topk(2)
    x, norm = randn(tokens, width), Norm(randn(width), 1e-5)
    check(routed_experts, x, ids, weights, experts, shared, norm, randn(tokens, width), 0.7)
    if tokens == 1:  # The kernels then choose the experts themselves.
        logits = (randn(1, count).float().argsort(-1) / 2 - 1).to(x.dtype)
        for scores in ((logits, Routing(2), None), (logits, Routing(3, True, True, 2.5), randn(count).float())):
            check(route_to_experts, x, scores, experts, shared, norm, randn(tokens, width), 0.7)
