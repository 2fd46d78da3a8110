"""The published shapes build on the meta device with the published parameter counts and tensor names."""

import itertools
import re

import pytest
import torch
from transformers.core_model_loading import revert_weight_conversion

import fleetlm
from benchmarks.presets import PRESETS

# Without openPangu's draft layers, and counting each MXFP4 weight once.
PARAMETERS = {
    "minicpm4-0.5b": 433_873_920,
    "minicpm4-8b": 8_185_253_888,
    "minicpm-2b": 2_724_880_896,
    "minicpm-s-1b": 1_360_246_272,
    "minicpm-moe-8x2b": 13_873_291_776,
    "openpangu-embedded-1b": 1_155_912_192,
    "openpangu-embedded-7b": 8_030_887_936,
    "openpangu-ultra": 719_093_767_680,
    "openpangu-r-72b": 73_765_885_408,
    "mistral-small-24b": 24_011_361_280,
    "gpt-oss-20b": 20_914_757_184,
    "gpt-oss-120b": 116_829_156_672,
    "mobius": 35_964_405_616,
}

# Braces expand as in a shell.
NORMS = "{input,post_attention}_layernorm.weight"
MLP = "{gate,up,down}_proj.weight"
ATTENTION = "self_attn.{q,k,v,o}_proj.weight"
GATED = "self_attn.{q_proj,k_proj,v_proj,o_proj,q_norm,k_norm}.weight"
SHARED = f"{NORMS} mlp.shared_expert.{MLP} mlp.shared_expert_gate.weight"
DELTA = "linear_attn.{A_log,dt_bias} linear_attn.{conv1d,norm,out_proj}.weight linear_attn.in_proj_{qkv,z,a,b}.weight"
SANDWICH = f"{NORMS} {{pre,post}}_mlp_layernorm.weight"
DRAFT = "{enorm,hnorm,eh_proj,embed_tokens,shared_head.norm,shared_head.head}.weight"
TIED = {"model.": "{embed_tokens,norm}.weight"}
UNTIED = TIED | {"": "lm_head.weight"}


def minicpm(last):
    return {f"model.layers.{{0..{last}}}.": f"{NORMS} {ATTENTION} mlp.{MLP}"}


def embedded(last):
    return {f"model.layers.{{0..{last}}}.": f"{NORMS} self_attn.{{q,k,v,o}}_proj.{{weight,bias}} mlp.{MLP}"}


def gpt_oss(last):
    names = "self_attn.{q,k,v,o}_proj.{weight,bias} self_attn.sinks mlp.router.{weight,bias} "
    return {f"model.layers.{{0..{last}}}.": f"{NORMS} {names} mlp.experts.{{gate_up,down}}_proj_{{blocks,scales,bias}}"}


TENSORS = {
    "minicpm4-0.5b": TIED | minicpm(23),
    "minicpm4-8b": UNTIED | minicpm(31),
    "minicpm-2b": TIED | minicpm(39),
    "minicpm-s-1b": TIED | minicpm(51),
    "minicpm-moe-8x2b": TIED
    | {"model.layers.{0..39}.": f"{NORMS} {ATTENTION} mlp.gate.weight mlp.experts.{{0..7}}.w{{1,2,3}}.weight"},
    "openpangu-embedded-1b": TIED | embedded(25),
    "openpangu-embedded-7b": UNTIED | embedded(33),
    "openpangu-ultra": UNTIED
    | {
        "model.layers.{0..61}.": SANDWICH,
        "model.layers.{0..61}.self_attn.": "{q_a,q_b,kv_b,o}_proj.weight {q,kv}_a_layernorm.weight",
        "model.layers.{0..61}.self_attn.kv_a_proj_with_mqa.": "weight",
        "model.layers.{0..2}.mlp.": MLP,
        "model.layers.{3..61}.mlp.": f"gate.weight shared_experts.{MLP} experts.{{0..255}}.{MLP}",
        "model.layers.61.": DRAFT,
    },
    "openpangu-r-72b": UNTIED
    | {
        "model.layers.{0..50}.": SANDWICH,
        "model.layers.{0..50}.self_attn.": "{qkv_proj,k_layernorm,o_proj}.weight param_sink_{key,value}",
        "model.layers.{0..3}.mlp.": MLP,
        "model.layers.{4..50}.mlp.": f"gate.weight shared_experts.{MLP} experts.{{0..79}}.{MLP}",
        "model.layers.{4..50}.mlp.e_score_": "correction_bias",
        "model.layers.50.": DRAFT,
    },
    "mistral-small-24b": {
        "language_model.": "{model.embed_tokens,model.norm,lm_head}.weight",
        "language_model.model.layers.{0..39}.": f"{NORMS} {ATTENTION} mlp.{MLP}",
        "vision_tower.": "{patch_conv,ln_pre}.weight",
        "vision_tower.transformer.layers.{0..23}.": "{attention,ffn}_norm.weight attention.{q,k,v,o}_proj.weight",
        "vision_tower.transformer.layers.{0..23}.feed_forward.": MLP,
        "multi_modal_projector.": "{norm,patch_merger.merging_layer,linear_1,linear_2}.weight",
    },
    "gpt-oss-20b": UNTIED | gpt_oss(23),
    "gpt-oss-120b": UNTIED | gpt_oss(35),
    "mobius": {
        "": "lm_head.weight mtp.{fc,norm,pre_fc_norm_embedding,pre_fc_norm_hidden}.weight",
        "mtp.layers.0.": f"{GATED} {SHARED} mlp.gate.weight mlp.experts.{{0..255}}.{MLP}",
        "model.language_model.": "{embed_tokens,norm}.weight",
        "model.language_model.meta_mlp.{0..3}.": "gate.weight experts.{gate_up,down}_proj",
        **{f"model.language_model.layers.{i}.": f"{SHARED} {GATED if i % 4 == 3 else DELTA}" for i in range(40)},
        "model.visual.": "pos_embed.weight {patch_embed.proj,merger.norm}.{weight,bias}",
        "model.visual.merger.": "linear_fc{1,2}.{weight,bias}",
        "model.visual.blocks.{0..26}.": "{norm1,norm2,attn.qkv,attn.proj,mlp.linear_fc1,mlp.linear_fc2}.{weight,bias}",
    },
}


def expand(pattern):
    def choices(text):
        first, dots, last = text.partition("..")
        return map(str, range(int(first), int(last) + 1)) if dots else text.split(",")

    return map("".join, itertools.product(*map(choices, re.split("[{}]", pattern))))


def tensors_as_saved(config):
    with torch.device("meta"):
        model = getattr(fleetlm, config.architectures[0])(config)
    model.use_published_names()
    return revert_weight_conversion(model, dict(model.named_parameters()))


def count_parameters(config, tensors):
    draft_layer = f"model.layers.{config.get_text_config().num_hidden_layers}."
    weights = {"blocks": 2, "scales": 0}
    return sum(t.numel() * weights.get(name[-6:], 1) for name, t in tensors.items() if not name.startswith(draft_layer))


@pytest.mark.parametrize("preset", PRESETS)
def test_published_counts_and_names(preset):
    config = PRESETS[preset]()
    tensors = tensors_as_saved(config)
    assert count_parameters(config, tensors) == PARAMETERS[preset]
    patterns = [prefix + end for prefix, ends in TENSORS[preset].items() for end in ends.split()]
    assert set(tensors) == {name for pattern in patterns for name in expand(pattern)}
