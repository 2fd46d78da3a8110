"""Options that no stock model has, against their equations written out for one unpadded row."""

import random

import pytest
import torch
import torch.nn.functional as F

from tests.cases import assert_close, random_ids
from tests.families.random_configs import random_overrides
from tests.tiny import tiny_model

IDS = random_ids(1, 19)
DISTANCE = torch.arange(19)[:, None] - torch.arange(19)


def norm(x, module):
    return module.weight * x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt()


def gated(x, mlp):
    return mlp.down_proj(F.silu(mlp.gate_proj(x)) * mlp.up_proj(x))


def turned(pairs):
    """Complex [T, heads, pairs], each turned by its position times its frequency."""
    angles = torch.arange(len(pairs))[:, None, None] * 100.0 ** -(torch.arange(pairs.shape[-1]) / pairs.shape[-1])
    return pairs * torch.exp(1j * angles)


def attend(q, k, v, visible):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("thd,shd->hts", q, k) / q.shape[-1] ** 0.5
    return torch.einsum("hts,shd->thd", scores.masked_fill(~visible, -torch.inf).softmax(-1), v).flatten(1)


def pro_attention(x, attention, config):
    def rotated(y):
        pairs = turned(torch.view_as_complex(y[..., : config.qk_rope_dim].unflatten(-1, (-1, 2)).contiguous()))
        return torch.cat([torch.view_as_real(pairs).flatten(2), y[..., config.qk_rope_dim :]], dim=-1)

    heads, groups, size = (
        config.num_attention_heads,
        config.num_key_value_heads,
        config.qk_nope_dim + config.qk_rope_dim,
    )
    q, k, v = attention.qkv_proj(x).split([heads * size, groups * size, groups * config.v_channels], dim=-1)
    q, k, v = q.view(19, heads, -1), norm(k.view(19, groups, -1), attention.k_layernorm), v.view(19, groups, -1)
    q, k, visible = rotated(q), rotated(k), (DISTANCE >= 0) & ((config.interleaved_sliding_window or 19) > DISTANCE)
    if sinks := config.param_sink_number:
        values = attention.param_sink_value if config.param_sink_with_value else torch.zeros(sinks, *v.shape[1:])
        k, v = torch.cat([k, norm(attention.param_sink_key, attention.k_layernorm)]), torch.cat([v, values])
        visible = F.pad(visible, (0, sinks), value=True)
    return attention.o_proj(attend(q, k, v, visible))


def pro_experts(x, mlp, config):
    scores = torch.sigmoid(x @ mlp.gate.weight.T)
    chosen = (scores + mlp.e_score_correction_bias).topk(config.num_experts_per_tok).indices
    weights = scores * torch.zeros_like(scores).scatter(1, chosen, 1)
    if config.norm_topk_prob and config.num_experts_per_tok > 1:
        weights = weights / weights.sum(-1, keepdim=True)
    gate, up = torch.einsum("td,eid->tei", x, mlp.experts.gate_up_proj).chunk(2, dim=-1)
    routed = torch.einsum("te,tei,edi->td", weights, F.silu(gate) * up, mlp.experts.down_proj)
    return config.routed_scaling_factor * routed + gated(x, mlp.shared_experts)


@pytest.mark.parametrize("seed", range(8))
def test_pro(seed):
    model = tiny_model("openpangu-pro", seed, **random_overrides("openpangu-pro", random.Random(seed)))
    config, x = model.config, model.model.embed_tokens(IDS[0])
    for index, block in enumerate(model.model.layers[: config.num_hidden_layers]):

        def feed_forward(y, index=index, mlp=block.mlp):
            return gated(y, mlp) if index in config.mlp_only_layers else pro_experts(y, mlp, config)

        mixed = pro_attention(norm(x, block.input_layernorm), block.self_attn, config)
        if config.sandwich_norm:
            x = x + norm(mixed, block.post_attention_layernorm)
            x = x + norm(feed_forward(norm(x, block.pre_mlp_layernorm)), block.post_mlp_layernorm)
        else:
            x = x + mixed + feed_forward(norm(x + mixed, block.post_attention_layernorm))
    assert_close(model(IDS).logits[0], model.lm_head(norm(x, model.model.norm)))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("window", [None, 4])
def test_bidirectional_embedded(window, attention):
    def rotated(y):
        pairs = turned(torch.complex(*y.view(19, -1, 8).chunk(2, dim=-1)))
        return torch.cat([pairs.real, pairs.imag], dim=-1)

    model = tiny_model("openpangu-embedded", is_causal=False, interleaved_sliding_window=window)
    model.set_attn_implementation(attention)
    x = model.model.embed_tokens(IDS[0])
    for block in model.model.layers:
        y, own = norm(x, block.input_layernorm), block.self_attn
        q, k, v = rotated(own.q_proj(y)), rotated(own.k_proj(y)), own.v_proj(y).view(19, -1, 8)
        x = x + own.o_proj(attend(q, k, v, DISTANCE.abs() < (window or 19)))
        x = x + gated(norm(x, block.post_attention_layernorm), block.mlp)

    ids, mask = random_ids(2, 25, seed=1), torch.ones(2, 25, dtype=torch.long)
    ids[1, 4:23], mask[1, :4], mask[1, 23:] = IDS[0], 0, 0
    assert_close(model.model(ids, attention_mask=mask).last_hidden_state[1, 4:23], norm(x, model.model.norm))
    with pytest.raises(ValueError, match="`is_causal=False`"):
        model.generate(IDS, max_new_tokens=1)


@pytest.mark.parametrize(
    ("options", "biased"),
    [
        ({}, "qkvo"),
        ({"bias": False}, ""),
        ({"bias": False, "attention_bias": True}, "qkvo"),
        ({"qkv_bias": False}, "o"),
        ({"bias": False, "qkv_bias": True, "mlp_bias": True}, "qkvgud"),
    ],
)
def test_which_projections_of_embedded_have_a_bias(options, biased):
    block = tiny_model("openpangu-embedded", **options).model.layers[0]
    assert "".join(key.split(".")[1][0] for key in block.state_dict() if key.endswith("bias")) == biased


def test_experts_never_have_a_bias_and_the_shared_expert_is_optional():
    block = tiny_model("openpangu-ultra", mlp_bias=True, num_shared_experts=None).model.layers[1]
    assert set(block.mlp.state_dict()) == {"gate.weight", "experts.gate_up_proj", "experts.down_proj"}


def test_layer_scale_equals_scaled_output_matrices():
    scaled = tiny_model("mobius", layer_scale=True, num_blocks=3)  # A bank for each layer, so that it can be scaled.
    plain = tiny_model("mobius", num_blocks=3)
    plain.load_state_dict(scaled.state_dict(), strict=False)
    for source, block, bank in zip(
        *(m.text_stack.layers for m in (scaled, plain)), plain.text_stack.meta_mlp, strict=True
    ):
        output = block.self_attn.o_proj if hasattr(block, "self_attn") else block.linear_attn.out_proj
        output.weight *= 1 + source.attn_layer_scale.view(-1, 1)
        for matrix in (block.mlp.shared_expert.down_proj.weight, bank.experts.down_proj):
            matrix *= 1 + source.ffn_layer_scale.view(-1, 1)
    assert_close(scaled(IDS).logits, plain(IDS).logits)


def test_one_chosen_expert_keeps_its_sigmoid_weight():
    logits = [
        tiny_model("openpangu-ultra", num_experts_per_tok=1, norm_topk_prob=flag)(IDS).logits for flag in (True, False)
    ]
    assert_close(*logits)
