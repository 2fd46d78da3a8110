"""`kernel_report`: runs a few tokens and says what they ran on."""

from typing import Any

import torch

from ...hub_kernels.backend import recorded_choices
from .capture import capture_obstacle, waits_for_host

PROMPT_TOKENS = 80  # More than the few-token kernels take, so that the prompt runs as long ones do.


def kernel_report(model: Any) -> dict[str, str]:
    config, weight = model.text_stack.config, next(model.parameters())
    length = max(1, min(PROMPT_TOKENS, config.max_position_embeddings - 2))
    prompt = torch.zeros(1, length, dtype=torch.long, device="cpu" if weight.is_meta else weight.device)
    can_generate = model.lm_head is not None and getattr(config, "is_causal", True)
    with torch.no_grad(), recorded_choices() as choices:
        if can_generate:
            settings = type(model.generation_config)(
                max_new_tokens=2, min_new_tokens=2, do_sample=False, use_cache=True
            )
            model.generate(prompt, settings, attention_mask=torch.ones_like(prompt))
        else:
            model(prompt)

    obstacle: str | None
    if not can_generate:
        obstacle = "this model does not generate"
    elif config._attn_implementation == "eager":
        obstacle = "attn_implementation is eager"
    else:
        obstacle = capture_obstacle(model)
    if obstacle is None and (op := waits_for_host(choices | {"attention": "triton"})):
        obstacle = f"the reference of `{op}` waits for the host"
    return dict(sorted(choices.items())) | {"decoding": "captured" if obstacle is None else f"not captured: {obstacle}"}
