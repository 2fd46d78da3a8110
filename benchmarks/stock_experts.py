"""This package's experts op, loaded by `kernels`, in a stock model: `python -m benchmarks.stock_experts`.

The model is Transformers' Qwen3-MoE at the width of Qwen3-30B-A3B, with 12 of its 48 layers and random weights.
`--smoke` runs a tiny one, also without a GPU.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import kernels
import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from benchmarks.timing import StepClock, generate, prefill_rate
from fleetlm.hub_kernels.hub.repository import build_kernel_repository

FULL = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_hidden_layers": 12, "head_dim": 128}
TINY = {"hidden_size": 64, "moe_intermediate_size": 32, "num_experts": 16, "num_hidden_layers": 1, "head_dim": 8}


@torch.no_grad()
def compare(smoke: bool, device: str) -> None:
    torch.manual_seed(0)
    config = Qwen3MoeConfig(**TINY if smoke else FULL, vocab_size=256 if smoke else 151936, norm_topk_prob=True)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    # With small embeddings, attention would make all tokens alike and send them to the same few experts.
    model.get_input_embeddings().weight.normal_()
    new_tokens, length = (4, 32) if smoke else (16, 4096)
    ids = torch.randint(config.vocab_size, (32, length), device=device)
    stock, experts, logits = model.config._experts_implementation, model.model.layers[-1].mlp.experts, []

    def decoding(rows: int) -> float:
        clock = StepClock()
        generate(model, ids[:rows, :16], new_tokens, streamer=clock)
        return rows / clock.median_step()

    print(f"{torch.cuda.get_device_name() if device == 'cuda' else 'CPU'}, {config.num_hidden_layers} layers, tokens/s")
    rounds: dict[str, list[list[float]]] = {stock: [], "fleetlm": []}
    # The sides take turns, because the host's speed drifts, and stock decoding waits for it.
    for _ in range(1 if smoke else 5):
        for name, rates in rounds.items():
            model.set_experts_implementation(name)
            rates.append([decoding(1), decoding(32), prefill_rate(model, ids[:1], 3, 1)])
    for name, rates in rounds.items():
        one, many, prefill = map(statistics.median, zip(*rates, strict=True))
        print(f"{name:>10}  batch 1: {one:,.1f}  batch 32: {many:,.0f}  prefill: {prefill:,.0f}")
        model.set_experts_implementation(name)
        logits.append(model(ids[:1, :32]).logits.float())

    used: list[int] = []
    experts.register_forward_pre_hook(lambda module, args: used.append(len(args[1].unique())))
    model(ids[:, :1])
    difference = (logits[0] - logits[1]).norm() / logits[0].norm()
    print(
        f"relative difference of the logits: {difference:.4f}; batch 32 uses {used[0]} of {config.num_experts} experts"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smoke", action="store_true")
    smoke = parser.parse_args().smoke
    if not (torch.cuda.is_available() or smoke):
        parser.error("needs a CUDA GPU, or --smoke")
    with tempfile.TemporaryDirectory() as folder:
        build_kernel_repository(folder)
        ALL_EXPERTS_FUNCTIONS.register("fleetlm", kernels.get_local_kernel(Path(folder)).experts_forward)
        compare(smoke, "cuda" if torch.cuda.is_available() else "cpu")


if __name__ == "__main__":
    main()
