"""Every private hook of Transformers' models that this code overrides. When an upgrade breaks something, look here."""

import os
import re
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from transformers import (
    GenerationConfig,
    GenerationMixin,
    LogitsProcessorList,
    MaxLengthCriteria,
    PreTrainedModel,
    StoppingCriteriaList,
)
from transformers.conversion_mapping import register_checkpoint_conversion_mapping
from transformers.core_model_loading import Concatenate, MergeModulelist, WeightConverter, WeightRenaming

from .generation.loop import DecodeLoop
from .generation.request import Request
from .layers.cache import ledger_of
from .layers.fp8 import SCALE_SUFFIX, is_fp8
from .layers.strict_loading import (
    check_missing,
    check_shapes,
    check_stored_experts,
    marked_generation_config,
    report_unquantised_experts,
    stored_tensors,
)

CACHE_IMPLEMENTATIONS = (None, "dynamic", "static")


def mask_columns(generation_config: GenerationConfig, model_kwargs: dict[str, Any]) -> int:
    """The columns of the whole text, cached or not. `generate` drops a mask without padding and notes its length."""
    mask = model_kwargs.get("attention_mask")
    return generation_config._mask_length if mask is None else mask.shape[1]


class CheckpointNames(PreTrainedModel):
    """Maps between the published tensor names and the modules, on loading and back on saving."""

    # The gate, up and down matrices of experts that are stored one by one.
    stored_expert_names: tuple[str, str, str] | None = None
    # Published prefixes and their module paths. They go with each call: registered under a name that
    # Transformers also has, they would damage the stock model.
    stored_prefixes: dict[str, str] = {}

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        if not hasattr(config, "packed_formats"):  # Not by identity: remote code loads its config class twice.
            raise TypeError(
                f"`config` is a {type(config).__module__}.{type(config).__name__}, but this model needs its own "
                f"kind: load it with `{type(self).__name__}.config_class.from_pretrained(...)`."
            )
        config.take_edits()
        super().__init__(config, *args, **kwargs)

    @classmethod
    def expert_converters(cls) -> list[WeightConverter]:
        if cls.stored_expert_names is None:
            return []
        converters = []
        for suffix in ("", SCALE_SUFFIX):
            gate, up, down = (f"mlp.experts.*.{name}.weight{suffix}" for name in cls.stored_expert_names)
            joined = [MergeModulelist(0), Concatenate(1)]
            converters.append(WeightConverter([gate, up], f"mlp.experts.gate_up_proj{suffix}", operations=joined))
            converters.append(WeightConverter(down, f"mlp.experts.down_proj{suffix}", operations=[MergeModulelist(0)]))
        return converters

    @classmethod
    def module_path(cls, name: str) -> str:
        """A published tensor name with its prefix as it is here."""
        for stored, path in cls.stored_prefixes.items():
            if name.startswith(stored):
                return path + name.removeprefix(stored)
        return name

    @classmethod
    def prefix_patterns(cls) -> dict[str, str]:
        return {f"^{re.escape(stored)}": path for stored, path in cls.stored_prefixes.items()}

    @classmethod
    def with_published_names(cls, load_arguments: dict[str, Any]) -> dict[str, Any]:
        if converters := cls.expert_converters():
            # On every load, since another version of this code may have registered its own in between.
            register_checkpoint_conversion_mapping(cls.config_class.model_type, converters, overwrite=True)
        if not cls.stored_prefixes:
            return load_arguments
        return load_arguments | {"key_mapping": (load_arguments.get("key_mapping") or {}) | cls.prefix_patterns()}

    def use_published_names(self) -> None:
        """On saving, Transformers would undo only what loading did, and nothing for a new model."""
        renamings = [WeightRenaming(stored, path) for stored, path in self.prefix_patterns().items()]
        # Mobius stores its banks stacked, under names that the patterns do not match.
        stacks = (module for path, module in self.named_modules() if path.endswith("mlp.experts"))
        # FP8 experts that came stacked stay so: a block may hold both gate and up rows.
        stays_stacked = any(is_fp8(stack) and not stack.has_split_scales for stack in stacks)
        self._weight_conversions = [*renamings, *([] if stays_stacked else self.expert_converters())]

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        if getattr(self, "hf_quantizer", None) is None or self.stored_prefixes:  # A quantiser has its own layout.
            self.use_published_names()
        super().save_pretrained(save_directory, *args, **kwargs)

    @staticmethod
    def _load_pretrained_model(
        model: Any, state_dict: Any, checkpoint_files: list[str] | None, load_config: Any, **kwargs: Any
    ) -> Any:
        if model.stored_expert_names is not None and not load_config.ignore_mismatched_sizes:
            check_stored_experts(model, state_dict or stored_tensors(checkpoint_files or []), model.stored_expert_names)
        if load_config.hf_quantizer is not None:
            report_unquantised_experts(model, load_config.hf_quantizer)
        frozen = [name for name, parameter in model.named_parameters() if not parameter.requires_grad]
        result = PreTrainedModel._load_pretrained_model(model, state_dict, checkpoint_files, load_config, **kwargs)
        for name in frozen:  # Loading makes every floating-point parameter trainable.
            model.get_parameter(name).requires_grad_(False)
        return result

    @staticmethod
    def _finalize_model_loading(model: PreTrainedModel, load_config: Any, loading_info: Any) -> Any:
        if not load_config.ignore_mismatched_sizes:
            check_shapes(loading_info.mismatched_keys)
        model._adjust_missing_and_unexpected_keys(loading_info)
        # Before missing tensors are given memory and random values. Tied ones may yet be found, so they wait.
        tied = {name for pair in model.all_tied_weights_keys.items() for name in pair}
        check_missing(model, loading_info.missing_keys - tied, load_config.pretrained_model_name_or_path)
        # Unused tensors stay out of the log: `check_loaded_tensors` raises unless they are unused on purpose.
        unused, loading_info.unexpected_keys = loading_info.unexpected_keys, set()
        loading_info = PreTrainedModel._finalize_model_loading(model, load_config, loading_info)
        loading_info.unexpected_keys = unused
        return loading_info


class FleetGenerationMixin(GenerationMixin):
    """Sends greedy search and sampling through `DecodeLoop`, and gives every other mode a cache that fits."""

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self.sessions.clear()  # `.to()` and its kin: graphs would be stale, and their memory is wanted back.
        return super()._apply(*args, **kwargs)

    def adjust_generation_fn(
        self, generation_config: Any, from_auto_class: bool, from_pipeline: Any, source: Any, **kwargs: Any
    ) -> None:
        if generation_config is None and source is not None:
            generation_config = marked_generation_config(Path(source, kwargs["subfolder"] or ""))
        super().adjust_generation_fn(generation_config, from_auto_class, from_pipeline, source, **kwargs)

    def _prepare_model_inputs(self, inputs: Any, bos_token_id: Any, model_kwargs: dict[str, Any]) -> Any:
        prompt, name, model_kwargs = super()._prepare_model_inputs(inputs, bos_token_id, model_kwargs)
        if not isinstance(prompt, Tensor):
            raise TypeError(f"`{name}` must be a tensor, not a {type(prompt).__name__}; unpack a tokenizer's with **.")
        if prompt.ndim < 2 or prompt.numel() == 0:
            raise ValueError(
                f"`{name}` must be [batch, tokens] and not empty, but has the shape {tuple(prompt.shape)}."
            )
        return prompt, name, model_kwargs

    def _prepare_position_ids_for_generation(
        self, inputs_tensor: Tensor, model_kwargs: dict[str, Any]
    ) -> Tensor | None:
        """The model counts text positions itself. Those of images must be found while their grids are at hand."""
        if not hasattr(self.model, "prompt_positions"):
            return None
        ids = model_kwargs.get("input_ids") if inputs_tensor.is_floating_point() else inputs_tensor
        arguments = model_kwargs | {"input_ids": ids if ids is not None and ids.numel() else None}
        earlier = model_kwargs["attention_mask"].shape[1] - inputs_tensor.shape[1]
        if not earlier:
            arguments["cache"] = None  # The prompt is the whole text, and follows nothing.
        positions = self.model.prompt_positions(**arguments)
        return None if positions is None else F.pad(positions, (earlier, 0))

    def _validate_generated_length(
        self, generation_config: GenerationConfig, input_ids_length: int, *args: Any
    ) -> None:
        generation_config._prompt_length = input_ids_length  # The hook that follows is not told.
        super()._validate_generated_length(generation_config, input_ids_length, *args)

    def _prepare_cache_for_generation(
        self,
        generation_config: GenerationConfig,
        model_kwargs: dict[str, Any],
        generation_mode: Any,
        batch_size: int,
        max_cache_length: int,
    ) -> None:
        if self.lm_head is None:
            raise ValueError("A model loaded with `encoder_layers` has no head and cannot generate.")
        if generation_config.cache_implementation not in CACHE_IMPLEMENTATIONS:
            raise ValueError(
                f"`cache_implementation` is {generation_config.cache_implementation!r}; allowed values are "
                f"{', '.join(map(repr, CACHE_IMPLEMENTATIONS))}."
            )
        mask, given = model_kwargs.get("attention_mask"), model_kwargs.get("cache")
        cache = self.text_stack.prepare_cache(given)
        if given is not None:
            cache._is_user_defined = generation_config.use_cache = True
        if generation_config.use_cache is not False:
            model_kwargs["cache"] = cache
        if generation_config.is_assistant:
            cache.activate_past_recording(recurrent_states_to_keep=2 * (generation_config.num_assistant_tokens or 0))

        # Stop at the context limit. A prompt that fills the context still gets one token, which is never fed.
        longest = generation_config._mask_length if mask is None else int((mask != 0).sum(-1).max())
        room = max(self.text_stack.config.max_position_embeddings - longest, 1)
        generation_config._most_columns = generation_config._prompt_length + room
        generation_config.max_length = min(generation_config.max_length, generation_config._most_columns)

    def _prefill(
        self, input_ids: Tensor, generation_config: GenerationConfig, model_kwargs: dict[str, Any], **kwargs: Any
    ) -> Any:
        cache, mask, embeddings = (model_kwargs.get(key) for key in ("cache", "attention_mask", "inputs_embeds"))
        ledger = None if cache is None else ledger_of(cache)
        seen, columns = 0 if ledger is None else ledger.seen, mask_columns(generation_config, model_kwargs)
        rows, length = (input_ids if embeddings is None else embeddings).shape[:2]
        # Ids may be the whole text or only its new part. Transformers takes embeddings for the whole text.
        fits = columns == length or (embeddings is None and columns == seen + length)
        if not fits and not generation_config.is_assistant:
            raise ValueError(
                f"`attention_mask` has {columns} columns, but the prompt has {length} and {seen} are cached."
            )
        if ledger is not None and seen and (rows, length) == (ledger.rows, columns):
            # The whole text is here. If it has no new token, or masks cached ones differently, it is run afresh.
            if columns <= seen or (mask is not None and not ledger.agrees_with((mask != 0).cpu().numpy())):
                ledger.clear()
            elif embeddings is None and (encoded := model_kwargs.get("mm_encoder_outputs")):
                model_kwargs["mm_encoder_outputs"] = self.model.without_cached_features(encoded, input_ids, seen)
        return super()._prefill(input_ids, generation_config, model_kwargs, **kwargs)

    def _sample(
        self,
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        synced_gpus: bool = False,
        streamer: Any = None,
        tokenizer: Any = None,
        **model_kwargs: Any,
    ) -> Any:
        # A caller's own length criterion takes the place of the one that knows the context limit.
        stopping_criteria = StoppingCriteriaList(
            [*stopping_criteria, MaxLengthCriteria(generation_config._most_columns)]
        )
        if synced_gpus or self._needs_stock_loop(generation_config, model_kwargs):
            arguments = (input_ids, logits_processor, stopping_criteria, generation_config, synced_gpus, streamer)
            return super()._sample(*arguments, **model_kwargs)
        padding = generation_config._pad_token_tensor
        padding_id = 0 if padding is None else int(padding)
        request = Request(input_ids, generation_config, logits_processor, stopping_criteria, padding_id, streamer)
        cache = model_kwargs["cache"]
        returns_cache = bool(generation_config.return_dict_in_generate) or getattr(cache, "_is_user_defined", False)
        loop = DecodeLoop(self, request, cache, returns_cache)
        return loop.run(lambda inputs: self._prefill(input_ids, generation_config, inputs), model_kwargs)

    def _needs_stock_loop(self, generation_config: GenerationConfig, model_kwargs: dict[str, Any]) -> bool:
        asking = (generation_config, self.config, self.text_stack.config)
        wants_internals = generation_config.output_hidden_states or any(each.output_attentions for each in asking)
        # Prompt-learning adapters rewrite the inputs of every step.
        owner = getattr(self.prepare_inputs_for_generation, "__self__", None)
        learns_prompts = getattr(getattr(owner, "active_peft_config", None), "is_prompt_learning", False)
        is_eager = self.text_stack.config._attn_implementation == "eager"
        has_cache = model_kwargs.get("cache") is not None and model_kwargs.get("use_cache") is not False
        return bool(wants_internals or learns_prompts or is_eager or generation_config.is_assistant or not has_cache)

    def _assisted_decoding(
        self,
        input_ids: Tensor,
        generation_config: GenerationConfig,
        inputs_tensor: Tensor | None = None,
        assistant_model: Any = None,
        **kwargs: Any,
    ) -> Any:
        if generation_config.assistant_early_exit is not None:
            raise ValueError("`assistant_early_exit` needs a model trained for it, which none of these families is.")
        if assistant_model is not None:
            if kwargs.get("cache") is not None and kwargs["cache"].get_seq_length():
                # Transformers' loop begins by feeding all of `input_ids`, cached or not.
                if mask_columns(generation_config, kwargs) != input_ids.shape[1]:
                    raise ValueError("With an `assistant_model`, `input_ids` must hold the cached tokens too.")
                kwargs["cache"].reset()
            kwargs.update(inputs_tensor=inputs_tensor, assistant_model=assistant_model)
            return super()._assisted_decoding(input_ids, generation_config=generation_config, **kwargs)
        drafts = generation_config.prompt_lookup_num_tokens
        if drafts is not None and (not isinstance(drafts, int) or drafts < 1):
            raise ValueError(f"`prompt_lookup_num_tokens` is {drafts!r}; it must be a positive integer.")
        if drafts is None and getattr(self, "draft_block", None) is None:
            raise ValueError(
                "`use_mtp=True` needs a draft head, which this model lacks. Try `prompt_lookup_num_tokens`."
            )
        return self._sample(input_ids, generation_config=generation_config, **kwargs)
