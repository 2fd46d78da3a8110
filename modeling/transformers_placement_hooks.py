"""The hooks of Transformers' models that concern devices, processes and Hub kernels. Some are private."""

import os
from typing import Any

from transformers import PreTrainedModel
from transformers.distributed.parallel_utils import ALL_PARALLEL_STYLES

from ..hub_kernels.hub.attention import load_attention_kernel
from ..hub_kernels.hub.experts import load_experts_kernel
from ..hub_kernels.hub.table import ATTENTION_KERNELS, attention_name, experts_name
from .layers.attention import Attention
from .layers.experts import StackedExperts
from .placement.device_plan import plan_devices
from .placement.parallel_plans import SHARED_BY_HEADS, SharedByHeads, expert_plan, fsdp_plan, tensor_plan
from .placement.processes import check_layout, guard_generation, guard_pipeline


class PendingDeviceMap(dict):
    """A device map that is filled in once the model has been built, and before its weights load."""

    def __init__(self, max_memory: dict | None) -> None:
        super().__init__()
        self.max_memory = max_memory


class PlacementHooks(PreTrainedModel):
    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | os.PathLike[str] | None, *args: Any, **kwargs: Any
    ) -> Any:
        text_class = cls.config_class.sub_configs.get("text_config", cls.config_class)
        if kwargs.get("device_map") in ("auto", "balanced") and hasattr(text_class, "num_blocks"):
            kwargs["device_map"] = PendingDeviceMap(kwargs.get("max_memory"))
        return super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)

    @classmethod
    def _load_pretrained_model(
        cls, model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, **kwargs: Any
    ) -> Any:
        if isinstance(pending := load_config.device_map, PendingDeviceMap) and not pending:
            pending.update(plan_devices(model, pending.max_memory))
        return super()._load_pretrained_model(model, state_dict, checkpoint_files, load_config, **kwargs)

    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        if getattr(getattr(self.config, "distributed_config", None), "pp_size", 1) > 1:
            raise ValueError("A pipeline stage (`pp_size`) holds only some of the layers, so it cannot be saved.")
        tied = {name for pair in self.all_tied_weights_keys.items() for name in pair}
        if tied and tied <= {name for name, weight in self.named_parameters(remove_duplicate=False) if weight.is_meta}:
            self.tie_weights()  # Offloading gives each name a placeholder of its own, and both would be saved.
        super().save_pretrained(*args, **kwargs)

    @classmethod
    def maybe_distribute_model(cls, model: Any, layout: Any, meshes: Any) -> Any:
        if meshes is None:
            return model
        check_layout(model, layout)
        # On every load, since another version of this code may have registered its own in between.
        ALL_PARALLEL_STYLES.register(SHARED_BY_HEADS, SharedByHeads())
        model.tp_plan = tensor_plan(model, layout.tp_size)
        model.ep_plan, model.fsdp_plan = expert_plan(model), fsdp_plan(model, layout.ep_size > 1)
        model = super().maybe_distribute_model(model, layout, meshes)
        if layout.pp_size > 1:
            guard_pipeline(model)
        groups = [meshes.get_mesh(axis).get_group() for axis in ("tp", "pp") if getattr(layout, f"{axis}_size") > 1]
        if groups and model.can_generate():
            guard_generation(model, groups, is_pipeline=layout.pp_size > 1)
        return model

    def set_use_kernels(self, use_kernels: bool, *args: Any, **kwargs: Any) -> None:
        if use_kernels and getattr(getattr(self.config, "distributed_config", None), "ep_size", 1) > 1:
            raise ValueError(
                "`use_kernels` would replace the experts' `forward`, through which `ep_size` sends tokens."
            )
        super().set_use_kernels(use_kernels, *args, **kwargs)

    def _check_and_adjust_attn_implementation(self, attn_implementation: str | None, *args: Any, **kwargs: Any) -> str:
        name = attention_name(attn_implementation)
        self._prepare_attention(name)
        return name

    def _prepare_attention(self, name: str) -> None:
        for module in self.modules() if name in ATTENTION_KERNELS else ():
            if isinstance(module, Attention):
                load_attention_kernel(name, module.needs())

    def get_correct_experts_implementation(self, requested_experts: str | None) -> str:
        name = experts_name(requested_experts)
        stacks = [module for module in self.modules() if isinstance(module, StackedExperts)]
        for experts in stacks if name != "auto" else ():
            load_experts_kernel(name, experts.operand())
        for experts in stacks:
            experts.implementation = name
        return name

    @classmethod
    def _can_set_experts_implementation(cls) -> bool:
        return True

    def post_init(self) -> None:
        """Checks the configured kernels against the layers, which did not exist when Transformers asked."""
        config = self.config.get_text_config()
        self._prepare_attention(config._attn_implementation)
        self.get_correct_experts_implementation(config._experts_implementation)
        super().post_init()
