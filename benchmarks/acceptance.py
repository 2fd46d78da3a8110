"""Tokens per forward pass with drafts, on trained weights and one CPU core. `python -m benchmarks.acceptance`

Fails unless every greedy output equals the one without drafts.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import fleetlm
from benchmarks.texts import converted_smollm, python_manual

EDITS = ("Fix the spelling in this text and repeat it.", 'Repeat this text, but write "item" for "object".')
PARAGRAPHS, LOOKUP_DRAFTS = 4, 7

SMALL_MOBIUS = {
    "text_config": {
        **{"vocab_size": 256, "hidden_size": 96, "num_hidden_layers": 2, "full_attention_interval": 2},
        **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 24, "partial_rotary_factor": 0.5},
        "rope_parameters": {"rope_theta": 10000.0, "mrope_section": [2, 2, 2]},
        **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
        **{"linear_key_head_dim": 24, "linear_value_head_dim": 24},
        **{"num_blocks": 1, "num_experts": 8, "num_experts_per_tok": 2},
        **{"moe_intermediate_size": 64, "shared_expert_intermediate_size": 128},
        **{"mtp_num_experts": 4, "mtp_num_experts_per_tok": 2, "mtp_loss_coef": 0.5},
    },
    "vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 96},
}
STEPS, BATCH, WINDOW_BYTES, LEARNING_RATE = 1000, 8, 128, 5e-3
PROMPTS, PROMPT_BYTES, NEW_BYTES = 16, 64, 64


def counted_generate(model: Any, prompt: Tensor, **options: Any) -> tuple[Tensor, int]:
    """The new tokens, and the forward passes of the whole model after the prompt's."""
    passes = []
    with model.register_forward_hook(lambda *_: passes.append(None)):
        text = model.generate(prompt[None], attention_mask=torch.ones_like(prompt[None]), **options)
    return text[0, len(prompt) :], len(passes) - 1


def report(label: str, model: Any, prompts: list[Tensor], drafts: dict[str, Any], **options: Any) -> None:
    torch.manual_seed(0)
    tokens, rounds, rates = 0, 0, []
    for prompt in prompts:
        new, passes = counted_generate(model, prompt, **drafts, **options)
        if not options["do_sample"] and not torch.equal(new, counted_generate(model, prompt, **options)[0]):
            raise SystemExit(f"{label}: drafts changed the greedy output.")
        # The first token comes from the prompt's pass.
        tokens, rounds = tokens + len(new) - 1, rounds + passes
        rates.append((len(new) - 1) / max(passes, 1))
    spread = f"{min(rates):.2f} to {max(rates):.2f} over {len(prompts)} prompts"
    print(f"{label}: {tokens / rounds:.2f} tokens a round ({tokens} in {rounds} rounds; {spread})", flush=True)


def measure_prompt_lookup() -> None:
    prose = [" ".join(part.split()) for part in python_manual().split("\n\n") if not part.startswith(" ")]
    texts = [text for text in prose if 350 <= len(text) <= 500 and "object" in text][:PARAGRAPHS]
    tasks = {
        "editing": [f"{edit}\n\n{text}" for text in texts for edit in EDITS],
        "free writing": [f"Write a short story about a {subject}." for subject in ("fox", "ship", "baker", "clock")],
    }
    with tempfile.TemporaryDirectory() as folder:
        model, tokenizer = converted_smollm(Path(folder, "model"), torch.float32)
        for task, requests in tasks.items():
            chats = ([{"role": "user", "content": request}] for request in requests)
            prompts = [
                torch.tensor(tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids)
                for chat in chats
            ]
            drafts = {"prompt_lookup_num_tokens": LOOKUP_DRAFTS}
            report(f"SmolLM2, prompt lookup, {task}", model, prompts, drafts, max_new_tokens=100, do_sample=False)


def train(model: Any, text: Tensor, steps: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, steps, pct_start=0.1, cycle_momentum=False)
    windows = text.unfold(0, WINDOW_BYTES, 1)
    model.train()
    for _ in range(steps):
        batch = windows[torch.randint(len(windows), (BATCH,))]
        model(batch, labels=batch, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.eval()


def measure_draft_head(steps: int) -> None:
    text = torch.tensor(list(" ".join(python_manual().split()).encode()))
    seen, held_out = text.tensor_split([len(text) * 9 // 10])
    windows = held_out.unfold(0, WINDOW_BYTES, len(held_out) // PROMPTS)[:PROMPTS]
    torch.manual_seed(0)
    model = fleetlm.InternS2MobiusForConditionalGeneration(fleetlm.InternS2MobiusConfig(**SMALL_MOBIUS))
    untrained_head = {name: value.clone() for name, value in model.mtp.state_dict().items()}
    start = time.process_time()
    train(model, seen, steps)
    with torch.no_grad():
        loss = model(windows, labels=windows).loss
    size = sum(parameter.numel() for part in (model.text_stack, model.mtp) for parameter in part.parameters())
    seconds = time.process_time() - start
    print(f"Mobius of {size:,} parameters: {steps} steps in {seconds:.0f} s, held-out loss {loss:.2f}")

    arguments = model, list(windows[:, :PROMPT_BYTES]), {"use_mtp": True}
    report("Mobius, draft head, greedy", *arguments, max_new_tokens=NEW_BYTES, do_sample=False)
    # Greedy text from so small a model repeats itself, which flatters any drafter.
    report("Mobius, draft head, sampling", *arguments, max_new_tokens=NEW_BYTES, do_sample=True, top_k=0)
    model.mtp.load_state_dict(untrained_head)
    report("Mobius, untrained draft head, greedy", *arguments, max_new_tokens=NEW_BYTES, do_sample=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["lookup", "head"])
    parser.add_argument("--steps", type=int, default=STEPS, help="of training (default: %(default)s)")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.only != "head":
        measure_prompt_lookup()
    if arguments.only != "lookup":
        measure_draft_head(arguments.steps)


if __name__ == "__main__":
    main()
