"""What the models with a head offer to trainers."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers.utils import CONFIG_NAME, is_peft_available, logging

from ..layers.decoder import Decoder
from ..layers.experts import Router
from ..layers.fp8 import SCALE_SUFFIX
from ..layers.pretrained import FleetPreTrainedModel
from ..layers.strict_loading import STORED_EXPERT
from .balancing import balancing_loss

logger = logging.get_logger("transformers.fleetlm")

TRAINER_CHECKPOINT = re.compile(r"(tmp-)?checkpoint-\d+")


def _respell_rope(config_file: Path) -> None:
    """To resume, `Trainer` reads the config with the base class, which fails on the published `rope_scaling`."""
    fields = json.loads(config_file.read_text(encoding="utf-8"))
    if fields.get("rope_scaling") and "rope_theta" in fields:
        fields["rope_parameters"] = fields.pop("rope_scaling") | {"rope_theta": fields.pop("rope_theta")}
        config_file.write_text(json.dumps(fields, indent=2, sort_keys=True) + "\n", encoding="utf-8")


class ScaledEmbedding(nn.Embedding):
    """Shares the weight of a text stack's embeddings, and gives what the stack takes as `inputs_embeds`."""

    def __init__(self, stack: Decoder) -> None:
        super().__init__(stack.config.vocab_size, stack.config.hidden_size, device="meta")
        self.weight, self.embed = stack.embed_tokens.weight, stack.embed

    def forward(self, input: Tensor) -> Tensor:
        return self.embed(input.reshape(1, -1)).view(*input.shape, -1)


class Trainable(FleetPreTrainedModel):
    """A head on a base model. A family's subclass names its `base_class`."""

    base_class: type[FleetPreTrainedModel]
    peft_task: str

    @property
    def text_stack(self) -> Decoder:
        base: Any = self.model
        return getattr(base, "language_model", base)

    @property
    def embeddings(self) -> nn.Module | None:
        """Where PEFT's prompt learning looks first. It would otherwise embed the text without MiniCPM's scale."""
        stack = self.text_stack
        return None if stack.embedding_scale == 1 else nn.ModuleDict({"word_embeddings": ScaledEmbedding(stack)})

    def train(self, mode: bool = True) -> Self:
        is_packed = self.config.packed_weights or self.config.get_text_config().packed_weights
        if mode and is_packed and not hasattr(self, "peft_config"):
            logger.warning_once(
                "This model's packed matrices are frozen, so only its other weights will train. Adapt them with "
                "`model.lora_config()`, or call `model.dequantize()` to train them in full."
            )
        return super().train(mode)

    def balancing_loss(self, router_logits: tuple[Tensor, ...], attention_mask: Tensor | None) -> Tensor:
        router = next(module for module in self.text_stack.modules() if isinstance(module, Router))
        return balancing_loss(router_logits, router.routing, attention_mask)

    def lora_config(
        self, adapter: str | os.PathLike[str] | None = None, *, expert_rank: int | None = None, **options: Any
    ) -> Any:
        """A `peft.LoraConfig(**options)` for the text layers' projections and the experts, packed or not.

        `expert_rank` defaults to `r`, or less if the adapters would need over 4 GiB to train; 0 leaves the
        experts out. Given the folder of a saved `adapter`, this returns the `config=` with which PEFT loads it.
        """
        if not is_peft_available():
            raise ImportError("`lora_config` needs PEFT: pip install peft")
        from .lora import new_lora_config, saved_lora_config

        if adapter is None:
            return new_lora_config(self, expert_rank, {"task_type": self.peft_task} | options)
        if expert_rank is not None:
            raise ValueError("A saved adapter has its own ranks, so `expert_rank` cannot be given with it.")
        return saved_lora_config(adapter, options)

    def save_pretrained(
        self, save_directory: str | os.PathLike[str], is_main_process: bool = True, *args: Any, **kwargs: Any
    ) -> None:
        super().save_pretrained(save_directory, is_main_process, *args, **kwargs)
        config_file = Path(save_directory, CONFIG_NAME)
        if is_main_process and TRAINER_CHECKPOINT.fullmatch(config_file.parent.name) and config_file.exists():
            _respell_rope(config_file)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Also takes the names that `save_pretrained` writes, which is what `Trainer` passes when it resumes."""
        own = self.state_dict()
        if all(name in own for name in state_dict):
            return super().load_state_dict(state_dict, strict, assign)
        renamed = {}
        for name, value in state_dict.items():
            name = name if name in own else self.module_path(name)
            if place := self._expert_place(name, own):
                name, part = place
                if part.shape != value.shape:
                    raise ValueError(f"An expert of `{name}` is {tuple(value.shape)}, not {tuple(part.shape)}.")
                # In place, since a shard may hold only some of a stack's experts.
                with torch.no_grad():
                    part.copy_(value)
                value = own[name]
            renamed[name] = value
        return super().load_state_dict(renamed, strict, assign)

    def _expert_place(self, name: str, own: dict[str, Tensor]) -> tuple[str, Tensor] | None:
        """The stacked parameter that holds an expert's stored matrix, and that matrix's part of it."""
        weight = name.removesuffix(SCALE_SUFFIX)
        match, matrices = STORED_EXPERT.fullmatch(weight), self.stored_expert_names or ()
        if match is None or match["part"] not in matrices:
            return None
        index, expert = matrices.index(match["part"]), int(match["expert"])
        stacked = match["stack"] + ("down_proj" if index == 2 else "gate_up_proj") + name.removeprefix(weight)
        if stacked not in own or own[stacked].is_meta or expert >= len(own[stacked]):
            return None
        return stacked, own[stacked][expert] if index == 2 else own[stacked][expert].chunk(2)[index]
