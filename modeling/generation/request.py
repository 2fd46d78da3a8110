"""Sorts a `generate()` call's processors and criteria into those that run on the device and the rest."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import (
    EosTokenCriteria,
    GenerationConfig,
    LogitsProcessorList,
    MaxLengthCriteria,
    MinLengthLogitsProcessor,
    MinNewTokensLengthLogitsProcessor,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    StoppingCriteriaList,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from ...hub_kernels.sampling.state import DecodeState, SamplingPlan
from ...hub_kernels.upload import upload

DEVICE_PROCESSORS = (
    RepetitionPenaltyLogitsProcessor,
    MinLengthLogitsProcessor,
    MinNewTokensLengthLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
    MinPLogitsWarper,
)


@dataclass
class Request:
    prompt: Tensor
    config: GenerationConfig
    processors: LogitsProcessorList
    criteria: StoppingCriteriaList
    padding_id: int
    streamer: Any = None

    def __post_init__(self) -> None:
        stops = [criterion.eos_token_id for criterion in self.criteria if type(criterion) is EosTokenCriteria]
        self.stop_ids = {token for ids in stops for token in ids.flatten().tolist()}
        self.pads_finished_rows = any(hasattr(criterion, "eos_token_id") for criterion in self.criteria)
        lengths = [criterion.max_length for criterion in self.criteria if type(criterion) is MaxLengthCriteria]
        self.budget = max(1, min(lengths, default=self.config.max_length) - self.prompt.shape[1])
        known = (EosTokenCriteria, MaxLengthCriteria)
        self.host_criteria = StoppingCriteriaList(item for item in self.criteria if type(item) not in known)
        self._by_type = {type(processor): processor for processor in self.processors}
        self.plan = self._device_plan()

    def _device_plan(self) -> SamplingPlan | None:
        """None if the host has to choose the tokens."""
        config, kinds = self.config, self._by_type
        if config.return_dict_in_generate and (config.output_scores or config.output_logits):
            return None
        if [type(processor) for processor in self.processors] != [kind for kind in DEVICE_PROCESSORS if kind in kinds]:
            return None
        for processor in self.processors:
            if (
                getattr(processor, "filter_value", -math.inf) != -math.inf
                or getattr(processor, "min_tokens_to_keep", 1) > 1
            ):
                return None
            if hasattr(processor, "eos_token_id") and set(processor.eos_token_id.flatten().tolist()) != self.stop_ids:
                return None
        filters = [bool(config.do_sample) and kind in kinds for kind in DEVICE_PROCESSORS[-3:]]
        penalize = RepetitionPenaltyLogitsProcessor in kinds
        return SamplingPlan(penalize, self._fewest_new_tokens() > 0, bool(config.do_sample), *filters)

    def _value(self, kind: type, name: str, default: Any) -> Any:
        return getattr(self._by_type.get(kind), name, default)

    def _fewest_new_tokens(self) -> int:
        skipped = self._value(MinNewTokensLengthLogitsProcessor, "prompt_length_to_skip", 0)
        by_new_tokens = skipped + self._value(MinNewTokensLengthLogitsProcessor, "min_new_tokens", 0)
        return max(by_new_tokens, self._value(MinLengthLogitsProcessor, "min_length", 0)) - self.prompt.shape[1]

    def write_to(self, state: DecodeState, needs_seed: bool) -> None:
        """Readies `state` for this request's first token. The host goes on to capture a step while the prompt runs."""
        numbers = [
            self._value(RepetitionPenaltyLogitsProcessor, "penalty", 1),
            self._value(TemperatureLogitsWarper, "temperature", 1),
            self._value(TopKLogitsWarper, "top_k", 0),
            self._value(TopPLogitsWarper, "top_p", 1),
            self._value(MinPLogitsWarper, "min_p", 0),
        ]
        device = state.numbers.device
        state.numbers.copy_(upload(np.array(numbers, dtype=np.float32), device))
        seed = int(torch.randint(1 << 62, (), device="cpu")) if needs_seed else 0
        vocabulary = len(state.is_stop)
        fed_padding = self.padding_id if 0 <= self.padding_id < vocabulary else 0
        state.integers.copy_(upload(np.array([seed, self._fewest_new_tokens(), self.budget, fed_padding]), device))
        for tensor in (state.is_stop, state.is_seen, state.tokens, state.produced, state.is_finished, state.rounds):
            tensor.zero_()
        stops = np.array([token for token in self.stop_ids if 0 <= token < vocabulary], dtype=np.int64)
        state.is_stop.index_fill_(0, upload(stops, device), True)
        if self.plan is not None and self.plan.penalize:
            ignored = self._value(RepetitionPenaltyLogitsProcessor, "prompt_ignore_length", None)
            prompt = self.prompt.to(device)
            first = torch.as_tensor(0 if ignored is None else ignored, device=prompt.device).view(-1, 1)
            counts = (
                (torch.arange(prompt.shape[1], device=prompt.device) >= first) & (prompt >= 0) & (prompt < vocabulary)
            )
            state.is_seen[counts.nonzero()[:, 0], prompt[counts]] = True
