"""Full-size Mobius, with random weights, on a GPU capped at 24 GB: `python -m benchmarks.offload`.

Needs about 55 GB of host memory. `--smoke` runs a tiny model, also without a GPU.
"""

import argparse
import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import accelerate
import torch
from transformers.generation import BaseStreamer

import fleetlm
from benchmarks.presets import PRESETS
from fleetlm.modeling.placement.device_plan import plan_devices

GPU_BYTES = 24e9
WEIGHT_BYTES = 22.5e9  # about what "auto" takes of a 24 GB card
PROMPT_TOKENS = 16
MOST_THREADS = 16
TINY = {
    "text_config": {"vocab_size": 256, "hidden_size": 64, "num_hidden_layers": 4, "num_experts": 16}
    | {"num_attention_heads": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 2, "mtp_num_hidden_layers": 0},
    "vision_config": {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16, "out_hidden_size": 64},
}


class Clock(BaseStreamer):
    """Notes when the prompt and each new token arrive."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def allocate(model: torch.nn.Module, plan: dict) -> list[torch.Tensor]:
    """Gives each weight memory on its device, and returns the host's matrices, which are still to be filled."""
    unfilled = []
    for path, device in plan.items():
        for module in model.get_submodule(path).modules():
            constants = module.initial_values() if hasattr(module, "initial_values") else {}
            for name, meta in list(module.named_parameters(recurse=False)):
                weight = torch.empty(meta.shape, dtype=torch.bfloat16, device="cpu" if device == "disk" else device)
                if weight.ndim == 1:
                    weight.fill_(constants.get(name, 0))
                elif device == "cpu" and path.endswith(".experts"):
                    unfilled.append(weight)
                else:
                    fill([weight])
                module.register_parameter(name, torch.nn.Parameter(weight, requires_grad=False))
    return unfilled


def fill(weights: list[torch.Tensor]) -> None:
    """Random values. On the host one block is repeated, since drawing billions would take minutes."""
    for weight in weights:
        if weight.is_cuda:
            weight.normal_(std=0.02)
            continue
        block = torch.randn(min(weight.numel(), 1 << 18)).mul_(0.02).to(weight.dtype)
        whole = weight.numel() - weight.numel() % len(block)
        weight.view(-1)[:whole].view(-1, len(block)).copy_(block)
        weight.view(-1)[whole:].copy_(block[: weight.numel() - whole])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smoke", action="store_true")
    smoke, started = parser.parse_args().smoke, time.perf_counter()
    has_gpu = torch.cuda.is_available()
    if not (has_gpu or smoke):
        parser.error("needs a CUDA GPU, or --smoke")
    torch.set_num_threads(min(MOST_THREADS, len(os.sched_getaffinity(0))))
    torch.manual_seed(0)

    with accelerate.init_empty_weights():
        model = fleetlm.InternS2MobiusForConditionalGeneration(PRESETS["mobius"](**TINY if smoke else {}))
    model = model.bfloat16().eval()
    plan = plan_devices(model, {0: int(WEIGHT_BYTES), "cpu": "100GB"})
    if smoke:
        near, far = (0, "cpu") if has_gpu else ("cpu", "disk")
        owners = (name for name, module in model.named_modules() if next(module.parameters(False), None) is not None)
        plan = {name: far if name.endswith(".experts") else near for name in owners if ".linear_attn." not in name}
    if has_gpu:
        torch.cuda.set_per_process_memory_fraction(min(1, GPU_BYTES / torch.cuda.mem_get_info()[1]))
    unfilled = allocate(model, plan)

    prompt = torch.randint(256, (1, PROMPT_TOKENS), device="cuda" if has_gpu else "cpu")
    options = {"attention_mask": torch.ones_like(prompt), "do_sample": False, "eos_token_id": None}
    with tempfile.TemporaryDirectory() as folder:
        accelerate.dispatch_model(model, plan, offload_dir=folder, skip_keys=["cache"])
        with ThreadPoolExecutor(1) as pool:  # The kernels compile while the banks fill.
            filling = pool.submit(fill, unfilled)
            model.generate(prompt, max_new_tokens=3, **options)
            filling.result()
        ready, clock = time.perf_counter() - started, Clock()
        model.generate(prompt, max_new_tokens=4 if smoke else 40, streamer=clock, **options)

    prefill, *steps = (after - before for before, after in zip(clock.times, clock.times[1:], strict=False))
    config, step = model.config.text_config, statistics.median(steps)
    banks = [bank.experts for bank in model.text_stack.meta_mlp if bank.experts.down_proj.is_meta]
    share = config.num_hidden_layers / config.num_blocks * config.num_experts_per_tok / config.num_experts
    moved = share * sum(weight.nbytes for experts in banks for weight in experts.parameters()) / 1e9
    where = (
        f"{torch.cuda.get_device_name()}, peak {torch.cuda.max_memory_reserved() / 1e9:.1f} GB" if has_gpu else "CPU"
    )
    print(f"{where}; {len(banks)} of {config.num_blocks} banks offloaded; {torch.get_num_threads()} threads")
    print(f"decoding: {1 / step:.1f} tokens/s (median; {1 / max(steps):.1f} to {1 / min(steps):.1f})")
    print(f"moved: {moved:.2f} GB a token, {moved / step:.1f} GB/s overall")
    print(f"prompt of {PROMPT_TOKENS} tokens: {prefill:.2f} s; building and compiling: {ready:.0f} s")


if __name__ == "__main__":
    main()
