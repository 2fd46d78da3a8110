"""The kernels in bfloat16 at the published widths, in a few layers."""

import pytest
import torch
from peft import get_peft_model

from benchmarks.models import build_ours, random_prompt
from fleetlm.hub_kernels.experts.op import routed_experts
from fleetlm.hub_kernels.operands import Activation, ExpertWeights, Weight
from fleetlm.hub_kernels.projection.op import project_gated, project_onto
from fleetlm.modeling.training.block_graphs import BlockGraphs

CUTS = {
    "minicpm4-0.5b": {"num_hidden_layers": 24},
    "minicpm4-8b": {},
    "minicpm-s-1b": {},
    "minicpm-moe-8x2b": {},
    "openpangu-embedded-7b": {},
    "mistral-small-24b": {},
    "gpt-oss-20b": {},
    "mobius": {"num_hidden_layers": 4, "num_blocks": 1, "num_experts": 256, "mtp_num_hidden_layers": 0},
    "openpangu-r-72b": {"mlp_only_layers": [0], "num_experts": 40},
    "openpangu-ultra": {"num_dense_layers": 1, "num_routed_experts": 32, "moe_intermediate_size": 512},
}
PROMPT, STEPS, DRAFTED = 300, 24, 5


def logits_by_phase(model, ids):
    """The prompt's logits, those of single steps after it, and those of a step that checks drafts."""
    prefill = model(ids[:, :PROMPT])
    steps = [model(ids[:, [index]], cache=prefill.cache).logits for index in range(PROMPT, PROMPT + STEPS)]
    checked = model(ids[:, -DRAFTED:], cache=prefill.cache).logits
    return {"prefill": prefill.logits.float(), "decode": torch.cat(steps, dim=1).float(), "drafts": checked.float()}


@pytest.mark.parametrize("preset", CUTS)
def test_error_is_within_one_and_a_half_times_the_plain_paths(preset, monkeypatch, no_grad):
    model = build_ours(preset, **{"num_hidden_layers": 2, "vocab_size": 8192} | CUTS[preset])
    batches = [random_prompt(model, rows, PROMPT + STEPS + DRAFTED) for rows in (1, 5)]
    monkeypatch.setenv("FLEETLM_KERNELS", "triton")
    fast = [logits_by_phase(model, ids) for ids in batches]
    monkeypatch.setenv("FLEETLM_KERNELS", "torch")
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):  # cuDNN plans each new length slowly.
        plain = [logits_by_phase(model, ids) for ids in batches]
        exact = [logits_by_phase(model.float(), ids) for ids in batches]
    for index, ids in enumerate(batches):
        for phase, truth in exact[index].items():
            # The median over tokens, since a near tie in a router sends a few tokens elsewhere on either path.
            ours, theirs = (
                ((run[index][phase] - truth).norm(dim=-1) / truth.norm(dim=-1)).median().item() for run in (fast, plain)
            )
            print(f"{preset} batch {len(ids)} {phase}: {ours:.4f} against {theirs:.4f} = {ours / theirs:.2f}")
            assert ours <= 1.5 * theirs


@pytest.mark.parametrize("preset", ["minicpm4-8b", "gpt-oss-20b"])
def test_training_graphs_give_the_gradients_of_the_blocks(preset, monkeypatch):
    base = build_ours(preset, num_hidden_layers=2, vocab_size=8192)
    model = get_peft_model(base, base.lora_config(r=16, init_lora_weights=False, lora_dropout=0.1)).train()

    def gradients(seed):
        ids = random_prompt(model, 2, 320, seed)
        torch.manual_seed(seed)
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(ids, labels=ids).loss
        return torch.cat(
            [g.flatten() for g in torch.autograd.grad(loss, [w for w in model.parameters() if w.requires_grad])]
        )

    replayed = [gradients(seed) for seed in range(3)]
    (passes,) = base.text_stack.block_graphs.entries.values()
    assert all(graph.graph for graph in passes.graphs.values())
    monkeypatch.setattr(BlockGraphs, "prepare", lambda *_: None)
    for seed, found in enumerate(replayed):
        expected = gradients(seed)
        assert (found - expected).norm() <= 1e-2 * expected.norm()


def test_mlp_of_a_long_prompt(no_grad):
    x = torch.randn(4090, 4096, device="cuda", dtype=torch.bfloat16)
    gate, up, down = (x.new_empty(shape).normal_(std=0.02) for shape in [(16384, 4096)] * 2 + [(4096, 16384)])
    out = project_onto(x, project_gated(x, Weight(gate), Weight(up), Activation()), Weight(down), 0.25)
    exact, plain = (
        y + 0.25 * (torch.nn.functional.silu(y @ gate.to(y).T) * (y @ up.to(y).T)) @ down.to(y).T
        for y in (x.float(), x)
    )
    assert (out - exact).norm() <= 1.5 * (plain - exact).norm()


@pytest.mark.parametrize("tokens", [1, 400])
def test_last_expert_of_a_full_bank(tokens, no_grad):
    options = {"device": "cuda", "dtype": torch.bfloat16}
    gate_up, down = torch.empty(2560, 1024, 2048, **options), torch.empty(2560, 2048, 512, **options)
    for stack in (gate_up, down):
        stack[-8:].normal_(std=0.03)
    x, ids = torch.randn(tokens, 2048, **options), torch.arange(2552, 2560, device="cuda").expand(tokens, 8)
    weights = torch.rand(tokens, 8, device="cuda")
    out = routed_experts(x, ids, weights, ExpertWeights(Weight(gate_up), Weight(down), Activation()))
    gate, up = torch.einsum("nd,eid->nei", x.float(), gate_up[-8:].float()).chunk(2, dim=-1)
    expected = torch.einsum("nei,edi,ne->nd", torch.nn.functional.silu(gate) * up, down[-8:].float(), weights)
    assert (out - expected).norm() < 1e-2 * expected.norm()
