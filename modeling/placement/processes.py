"""What a model needs around Transformers' distributed engine: refusals at load, and guards on its calls."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from transformers.utils import logging

from ..layers.experts import StackedExperts

logger = logging.get_logger("transformers.fleetlm")

NOT_FROM_PIPELINES = ("labels", "output_hidden_states", "output_attentions", "output_router_logits")


def check_layout(model: Any, layout: Any) -> None:
    """Raises if the `DistributedConfig` cannot work for this model."""
    name = type(model).__name__
    counts = {module.num_experts for module in model.modules() if isinstance(module, StackedExperts)}
    if layout.ep_size > 1 and not counts:
        raise ValueError(f"`ep_size` is {layout.ep_size}, but this {name} has no experts.")
    if uneven := sorted(count for count in counts if count % layout.ep_size):
        raise ValueError(f"`ep_size` is {layout.ep_size}, which does not divide the {uneven[0]} experts of a layer.")
    if layout.pp_size > 1:
        if not hasattr(model.base_model, "layers") or getattr(model, "lm_head", None) is None:
            raise ValueError(
                f"{name} cannot run as a pipeline: Transformers splits only a text stack with a language head, and "
                "no vision tower or shared banks. Use `tp_size`, `fsdp_size` or a `device_map`."
            )
        if layout.tp_size > 1:
            raise ValueError("`pp_size` cannot go with `tp_size`: Transformers would shard layers that a stage lacks.")
        if layout.pp_size > len(model.base_model.layers):
            raise ValueError(f"`pp_size` is {layout.pp_size}, but there are {len(model.base_model.layers)} layers.")
    if counts and layout.tp_size > 1 and layout.ep_size == 1:
        logger.warning_once(f"Every process holds all experts. Add `ep_size={layout.tp_size}` to split them too.")


def guard_pipeline(model: Any) -> None:
    """Transformers' pipeline returns only logits, and silently drops the arguments that it has no name for."""
    forward = model.forward

    @functools.wraps(forward)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        for name in NOT_FROM_PIPELINES:
            if kwargs.get(name) is not None and kwargs[name] is not False:
                raise ValueError(f"A pipeline (`pp_size`) is for inference and returns only logits; drop `{name}`.")
        if kwargs.get("cu_seq_lens_q") is not None or kwargs.get("seq_idx") is not None:
            raise ValueError("A pipeline (`pp_size`) finds packed sequences only by their `position_ids`.")
        if "past_key_values" in kwargs:
            kwargs["cache"] = kwargs.pop("past_key_values")
        with torch.no_grad():
            return forward(*args, **kwargs)

    model.forward = guarded


def guard_generation(model: Any, groups: list[Any], is_pipeline: bool) -> None:
    """The processes of each of `groups` compute one batch together, so they must draw the same tokens."""
    generate = model.generate

    @functools.wraps(generate)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        settings = kwargs.get("generation_config") or model.generation_config
        if is_pipeline and kwargs.get("use_mtp", settings.use_mtp):
            raise ValueError("`use_mtp` needs the embeddings and the head in one process, which a pipeline lacks.")
        device = model.device
        seed = torch.randint(1 << 62, (1,), device="cpu").to(device)
        for group in groups:
            dist.broadcast(seed, group=group, group_src=0)
        with torch.random.fork_rng([] if device.type == "cpu" else [device]):
            torch.manual_seed(int(seed))
            return generate(*args, **kwargs)

    model.generate = guarded
