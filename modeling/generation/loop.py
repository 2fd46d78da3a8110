"""The decode loop. On CUDA each round replays one graph, and the host reads its tokens a round late."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.generation import GenerateDecoderOnlyOutput

from ...hub_kernels.backend import triton_obstacle
from ...hub_kernels.sampling.op import choose_tokens, commit_tokens
from ...hub_kernels.sampling.reference import draw
from ...hub_kernels.sampling.state import OUTBOX_SLOTS
from ..layers.cache import copy_cache
from ..layers.ledger import MAX_STEP_TOKENS
from .capture import capture_lock
from .drafters import DraftHead, DraftWidth, PromptLookup
from .request import Request
from .transcript import Transcript

HEAD_DRAFTS = 4  # what Mobius's authors advise
RESERVED_AHEAD = 512  # tokens; a large `max_new_tokens` takes memory only as it is used
EXPERT_DRAFT_COST = 0.15  # Each checked token wakes further experts.


@dataclass
class Prefill:
    """What a drafter learns about the prompt."""

    prompt: Tensor
    budget: int
    capacity: int
    hidden_states: Any
    attention_mask: Tensor | None
    position_ids: Tensor | None


class DecodeLoop:
    def __init__(self, model: Any, request: Request, cache: Cache, returns_cache: bool) -> None:
        self.model, self.request, self.cache, self.returns_cache = model, request, cache, returns_cache
        config, rows = request.config, len(request.prompt)
        # A returned cache must have the same columns in every row, which accepted drafts would not leave.
        can_draft = request.plan is not None and not (returns_cache and rows > 1)
        wanted = config.prompt_lookup_num_tokens or (HEAD_DRAFTS if config.use_mtp else 0)
        self.most_drafts = min(wanted, MAX_STEP_TOKENS - 1) if can_draft else 0
        drafting: Any = None  # "head", or the longest match to look up
        if self.most_drafts:
            drafting = (config.max_matching_ngram_size or 2) if config.prompt_lookup_num_tokens else "head"
        spare = 2 * (self.most_drafts + 1) - 1 if returns_cache else self.most_drafts
        self.spare = max(spare, cache.layers[0].ledger.spare)
        # A returned cache is a copy of the session's, so it must not inherit the room of a far longer job.
        size = (request.prompt.shape[1] + RESERVED_AHEAD).bit_length() if returns_cache else None
        self.session = model.sessions.take(model, rows, (self.spare, drafting, size))
        if drafting and self.session.drafter is None:
            self.session.drafter = DraftHead(model.new_draft_cache()) if drafting == "head" else PromptLookup(drafting)

        has_experts = getattr(model.text_stack.config, "num_experts_per_tok", 0)
        cost = (self.session.drafter.draft_cost if drafting else 0) + (EXPERT_DRAFT_COST if has_experts else 0)
        self.width = DraftWidth(self.most_drafts, cost)
        self.transcript = Transcript(request)
        self.raw_logits: tuple[Tensor, ...] | None = None
        if config.return_dict_in_generate:
            self.transcript.scores = () if config.output_scores else None
            self.raw_logits = () if config.output_logits else None
        self.in_flight: deque[tuple[torch.cuda.Event | None, int, int]] = deque()  # (event, round, drafts)
        self.rounds = 0
        # The host must mark the rows that it stops before the next round, if their padding is to be cached.
        self.host_stops_rows = bool(request.host_criteria) and request.pads_finished_rows and rows > 1
        runs_ahead = request.plan is not None and not (self.host_stops_rows and returns_cache)
        self.most_in_flight = OUTBOX_SLOTS if runs_ahead and self.session.recorder is not None else 1

    def run(self, prefill: Callable[[dict[str, Any]], Any], inputs: dict[str, Any]) -> Any:
        """`prefill` runs the prompt, given `generate`'s model arguments `inputs`."""
        try:
            self._start(prefill, inputs)
            while not self.transcript.is_done:
                while len(self.in_flight) < self.most_in_flight and self.rounds < self.request.budget:
                    self._launch_round()
                self.transcript.add(self._receive())
                if self.host_stops_rows and any(self.transcript.is_finished) and self.most_in_flight == 1:
                    self.session.state.is_finished.logical_or_(self._on_device(self.transcript.is_finished))
            while self.in_flight:
                self.transcript.add(self._receive())
        except BaseException:
            # The device may still write to this session's host buffer, which is about to be freed.
            if hasattr(self.session, "logits") and self.session.logits.is_cuda:
                torch.cuda.current_stream(self.session.logits.device).synchronize()
            raise
        if self.returns_cache:
            self._hand_back_cache()
        self.model.sessions.give_back(self.session)
        if self.request.streamer is not None:
            self.request.streamer.end()
        sequences = self.transcript.sequences()
        if not self.request.config.return_dict_in_generate:
            return sequences
        return GenerateDecoderOnlyOutput(sequences, self.transcript.scores, self.raw_logits, cache=self.cache)

    def _on_device(self, values: list[bool]) -> Tensor:
        return torch.tensor(values, device=self.session.logits.device)

    def _run_prompt(self, prefill: Callable[[dict[str, Any]], Any], inputs: dict[str, Any]) -> Any:
        session, request, ledger = self.session, self.request, self.session.ledger
        ledger.clear()
        if self.cache.get_seq_length():
            copy_cache(self.cache, session.cache)
        ledger.keep_spare(self.spare)
        # Recording during the prompt is only for a caller who asked their own cache for it.
        ledger.is_recording = self.cache.layers[0].ledger.is_recording
        embeddings = inputs.get("inputs_embeds")
        columns = max(request.prompt.shape[1], 0 if embeddings is None else embeddings.shape[1], ledger.seen)
        limit = self.model.text_stack.config.max_position_embeddings
        ledger.reserve(min(columns + min(request.budget, RESERVED_AHEAD), limit) + 2 * self.most_drafts)

        inputs = {**inputs, "cache": session.cache}
        if session.drafter is not None and session.drafter.needs_hidden_states:
            inputs["output_hidden_states"] = [0, -1]
        return prefill(inputs)

    def _run_prompt_in_all_memory(self, prefill: Callable[[dict[str, Any]], Any], inputs: dict[str, Any]) -> Any:
        """Buffers that were only kept for later calls must not be why this one fails."""
        stores = self.model.sessions, self.model.text_stack.prefill_graphs
        try:
            return self._run_prompt(prefill, inputs)
        except torch.OutOfMemoryError:
            if not any(store.entries for store in stores):
                raise
        for store in stores:
            store.clear()
        return self._run_prompt(prefill, inputs)

    def _start(self, prefill: Callable[[dict[str, Any]], Any], inputs: dict[str, Any]) -> None:
        session, request, ledger = self.session, self.request, self.session.ledger
        outputs = self._run_prompt_in_all_memory(prefill, inputs)
        self.prompt_tokens = int(ledger.real_counts().max())
        ledger.is_managed = True

        logits = outputs.logits[:, -1:]
        session.allocate(logits.shape[-1], logits.device)
        samples_in_kernel = request.plan is not None and request.plan.sample and triton_obstacle(logits) is None
        request.write_to(session.state, needs_seed=samples_in_kernel)
        first = self._choose_on_host(logits[:, 0]) if request.plan is None else self._choose(logits)
        commit_tokens(first, session.state)
        self._note_round(drafts=0)
        if session.drafter is not None:
            masks = inputs.get("attention_mask"), inputs.get("position_ids")
            seen = Prefill(request.prompt, request.budget, ledger.capacity, outputs.hidden_states, *masks)
            session.drafter.start(self.model, seen, first)
        session.drop_stale_graphs()

    def _choose(self, logits: Tensor) -> Tensor:
        assert self.request.plan is not None
        return choose_tokens(logits, self.request.plan, self.session.state)

    def _choose_on_host(self, logits: Tensor) -> Tensor:
        sequences = self.transcript.sequences()
        logits = logits.to(sequences.device, torch.float32, copy=True)
        scores = self.request.processors(sequences, logits)
        if self.transcript.scores is not None:
            self.transcript.scores += (scores,)
        if self.raw_logits is not None:
            self.raw_logits += (logits,)
        with capture_lock:
            tokens = draw(scores, bool(self.request.config.do_sample))
        return tokens[:, None].to(self.session.logits.device)

    def _launch_round(self) -> None:
        session, drafts = self.session, self.width.next() if self.most_drafts else 0
        furthest = max(map(len, self.transcript.received)) + (len(self.in_flight) + 1) * (self.most_drafts + 1)
        session.reserve(self.prompt_tokens + max(furthest, self.rounds) - 1)
        if self.request.plan is None:
            session.run(None, self._logits_round)
            commit_tokens(self._choose_on_host(session.logits), session.state)
        else:
            session.run((self.request.plan, drafts), lambda: self._whole_round(drafts))
        self._note_round(drafts)

    def _forward(self, width: int, **options: Any) -> Any:
        tokens = self.session.state.tokens[:, :width]
        return self.model(input_ids=tokens, cache=self.session.cache, use_cache=True, return_dict=True, **options)

    def _logits_round(self) -> None:
        self.session.logits.copy_(self._forward(1).logits[:, 0])

    def _whole_round(self, drafts: int) -> None:
        """Drafts, checks, accepts and rolls back, without the host."""
        state, drafter = self.session.state, self.session.drafter
        if drafts:
            drafter.propose(self.model, state, drafts)
        wants_hidden = drafter is not None and drafter.needs_hidden_states
        outputs = self._forward(1 + drafts, output_hidden_states=[-1] if wants_hidden else False)
        chosen = self._choose(outputs.logits)
        commit_tokens(chosen, state)
        if drafter is not None:
            counters = self.session.ledger.counters
            counters -= (1 + drafts - state.accepted).to(counters.device)
            drafter.observe(self.model, state, chosen, outputs.hidden_states[-1] if wants_hidden else None)

    def _note_round(self, drafts: int) -> None:
        device = self.session.logits.device
        event = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None
        self.in_flight.append((event, self.rounds, drafts))
        self.rounds += 1

    def _receive(self) -> list[list[int]]:
        event, number, drafts = self.in_flight.popleft()
        if event is not None:
            event.synchronize()
        rows = self.session.state.outbox[number % OUTBOX_SLOTS].tolist()
        self.width.record(drafts, [row[0] for row in rows])
        return [row[1 : 1 + row[0]] for row in rows]

    def _hand_back_cache(self) -> None:
        """Leaves the caller's cache with every returned token but the last, as Transformers does."""
        session, ledger = self.session, self.session.ledger
        fed = (self.rounds if session.drafter is None else len(self.transcript.received[0])) - 1
        ledger.add_columns(fed)
        ledger.take_back(fed - (len(self.transcript.columns) - 1))
        ledger.is_managed = False
        if session.drafter is not None:
            ledger.floor = ledger.seen  # Rejected drafts have overwritten the rings' spare slots.
        is_kept = self.model.sessions.will_keep(session)
        copy_cache(session.cache, self.cache, move=not is_kept)
