"""Draws odd shapes and options for `tiny_model`."""


def random_overrides(name, rng):
    def pick(*values):
        return rng.choice(values)

    def flag():
        return pick(True, False)

    layers, groups, experts = rng.randint(1, 3), rng.randint(1, 3), rng.randint(2, 7)
    window = rng.randint(1, 12)
    fields = {
        "vocab_size": rng.randint(254, 300),
        "hidden_size": pick(20, 27, 32),
        "num_hidden_layers": layers,
        "num_key_value_heads": groups,
        "num_attention_heads": groups * rng.randint(1, 3),
        "tie_word_embeddings": flag(),
    }
    dense = {"head_dim": pick(4, 6, 16), "intermediate_size": pick(13, 24)}
    routed = {"num_experts_per_tok": rng.randint(1, experts)}
    biases = {"bias": flag(), "qkv_bias": pick(None, True, False), "mlp_bias": flag()}
    pangu = routed | {"moe_intermediate_size": pick(7, 16), "sandwich_norm": flag(), "norm_topk_prob": flag()}
    sinks = pick(0, 1, 5)
    own = {
        "minicpm": dense | {"attention_bias": flag(), "rope_scaling": pick(None, {"type": "linear", "factor": 3.0})},
        "minicpm-moe": dense | routed | {"num_experts": experts},
        "gpt-oss": dense
        | routed
        | {"num_local_experts": experts, "sliding_window": window}
        | {"layer_types": [pick("sliding_attention", "full_attention") for _ in range(layers)]}
        | pick({"quantization_config": ...}, {"hidden_size": 64, "intermediate_size": 32}),
        "mistral3": dense | {"sliding_window": pick(None, window)},
        "mobius": routed
        | {"num_experts": experts, "num_blocks": rng.randint(1, 3), "layer_scale": flag(), "attention_bias": flag()}
        | {"layer_types": [pick("linear_attention", "linear_attention", "full_attention") for _ in range(layers)]}
        | {"linear_num_key_heads": groups, "linear_num_value_heads": groups * rng.randint(1, 3)}
        | {"linear_key_head_dim": pick(5, 16), "linear_value_head_dim": pick(6, 16)}
        | {"linear_conv_kernel_dim": rng.randint(1, 5), "moe_intermediate_size": pick(7, 16)},
        "openpangu-embedded": dense | biases | {"interleaved_sliding_window": pick(None, window, [window, None, 3])},
        "openpangu-ultra": pangu
        | {"num_routed_experts": experts, "num_dense_layers": rng.randint(0, 2), "num_shared_experts": pick(None, 2)}
        | {
            "attention_q_lora_dim": pick(None, 10),
            "attention_kv_lora_dim": pick(9, 16),
            "attention_v_dim": pick(5, 20),
        },
        "openpangu-pro": pangu
        | biases
        | {"num_experts": experts, "mlp_only_layers": pick([], [1]), "v_channels": pick(5, 20)}
        | {"param_sink_number": sinks, "param_sink_with_value": flag()}
        | {"interleaved_sliding_window": None if sinks else window},
    }
    return fields | own[name]
