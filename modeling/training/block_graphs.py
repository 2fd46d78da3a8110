"""Graphs for training on batches that the GPU would finish sooner than Python can launch their kernels.

Each block has two: its forward pass, and its forward and backward passes together. As with activation
checkpointing, only the block's input is kept between them. Autograd sees one node for each block, so gradient
hooks, accumulation and several forward passes before a backward one all work as usual.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from ...hub_kernels.dtypes import is_autocast, product_dtype
from ..generation.capture import GraphRecorder, GraphStore, Replayable
from ..layers.fixed_tokens import FixedLayout, FixedTokens, frame_for
from ..layers.rotary import Rotary
from ..layers.tokens import Tokens
from ..layers.twin import twin_of

MAX_SIZES = 32
MAX_GRADIENT_BYTES = 1 << 27  # of one block. A graph holds them twice more.
# A block's launches take about three times those of a prompt, and so does its work. Without checkpointing,
# the graph has to make up for a second forward pass.
CHECKPOINTED_ALLOWANCE, PLAIN_ALLOWANCE = 1.5, 0.75


class Snapshot:
    """A block as it is now, so that a backward pass repeats the forward one whatever is switched in between.

    Its parameters are new ones on the same memory: autograd ties the real ones to their hooks and to another stream.
    """

    def __init__(self, block: nn.Module) -> None:
        self.weights: list[nn.Parameter] = []  # those that train
        self.stand_ins: list[nn.Parameter] = []
        self.block = twin_of(block, self._stand_in)

    def _stand_in(self, weight: nn.Parameter) -> nn.Parameter:
        stand_in = nn.Parameter(weight.detach(), weight.requires_grad)
        if weight.requires_grad:
            self.weights.append(weight)
            self.stand_ins.append(stand_in)
        return stand_in


def _generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


class Passes:
    """All blocks' graphs for one size. They take turns at the same buffers."""

    def __init__(self, tokens: FixedTokens, rotary: Rotary, recorder: GraphRecorder, lock: threading.RLock) -> None:
        self.tokens, self.rotary, self.recorder, self.lock = tokens, rotary, recorder, lock
        self.graphs: dict[tuple, Replayable] = defaultdict(Replayable)
        self.buffers: dict[tuple, Tensor] = {}
        self.results: dict[tuple, list[Tensor | None]] = {}

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers.values())

    def _buffered(self, role: str, tensors: Sequence[Tensor | None]) -> list[Any]:
        copies = []
        for index, tensor in enumerate(tensors):
            if tensor is not None:
                key = role, index, tensor.shape, tensor.dtype
                if key not in self.buffers:
                    self.buffers[key] = tensor.new_empty(tensor.shape)
                tensor = self.buffers[key].copy_(tensor)
            copies.append(tensor)
        return copies

    def run(
        self, name: tuple, layout: FixedLayout, function: Callable[..., Sequence[Tensor | None]], *inputs: Tensor
    ) -> tuple[Tensor | None, ...]:
        """`function(*inputs)`, which must be the same work whenever `name` is."""
        with self.lock:
            self.tokens.load(layout)
            given = self._buffered("input", inputs)

            def work() -> None:
                self.tokens.turn(self.rotary, given[0].device)
                self.results[name] = self._buffered("result", function(*given))

            self.graphs[name].run(work, self.recorder)
            return tuple(None if result is None else result.clone() for result in self.results[name])


class BlockCall:
    """One block on one batch."""

    def __init__(self, passes: Passes, layout: FixedLayout, snapshot: Snapshot, records: bool) -> None:
        self.passes, self.layout, self.snapshot, self.records = passes, layout, snapshot, records
        device = layout.indices.device
        self.generator = _generator(device)
        self.random_state = self.generator.get_state()
        self.autocast = device.type, torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)

    def _outputs(self, x: Tensor, keep: Callable[[Tensor], Any]) -> list[Tensor]:
        """The block's output, and its router's logits if they are wanted. `keep` packs what autograd saves."""
        tokens = self.passes.tokens
        tokens.router_logits = [] if self.records else None
        # With gradients on in both passes, the ops take the same paths and so choose the same experts.
        autocast = torch.autocast(*self.autocast, cache_enabled=False)
        with torch.enable_grad(), saved_tensors_hooks(keep, lambda kept: kept), autocast:
            outputs = [self.snapshot.block.branches(x, tokens), *(tokens.router_logits or ())]
        tokens.router_logits = None
        return outputs

    def forward(self, x: Tensor) -> tuple:
        def outputs(x: Tensor) -> list[Tensor]:
            return self._outputs(x.detach().requires_grad_(), lambda saved: None)

        return self.passes.run((self.snapshot, "forward"), self.layout, outputs, x)

    def backward(self, x: Tensor, *given: Tensor) -> tuple:
        def gradients(x: Tensor, *given: Tensor) -> Sequence[Tensor | None]:
            x, weights = x.detach().requires_grad_(), self.snapshot.stand_ins
            with torch.autograd.set_multithreading_enabled(False):
                return torch.autograd.grad(self._outputs(x, Tensor.detach), [x, *weights], given, allow_unused=True)

        state = self.generator.get_state()
        self.generator.set_state(self.random_state)  # for the same dropout
        try:
            return self.passes.run((self.snapshot, "backward"), self.layout, gradients, x, *given)
        finally:
            self.generator.set_state(state)


class GraphedBlock(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: BlockCall, x: Tensor, *weights: Tensor) -> tuple:
        ctx.call = call
        ctx.save_for_backward(x, *weights)  # Autograd then notices if a weight is overwritten in between.
        return call.forward(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple:
        return None, *ctx.call.backward(ctx.saved_tensors[0], *gradients)


def _has_plain_checkpointing(block: Any) -> bool:
    """Offloading and selective checkpointing are choices about memory, which a graph would overrule."""
    function = block._gradient_checkpointing_func
    return getattr(function, "func", function) is checkpoint and "context_fn" not in getattr(function, "keywords", ())


class BlockGraphs(GraphStore):
    trains = True

    def clear(self) -> None:
        with self.lock:
            super().clear()
            self.snapshots: list[Snapshot] = []

    def prepare(self, stack: Any, x: Tensor, tokens: Tokens) -> tuple[Tensor, Callable[..., Any]] | None:
        """`x` at a fixed size and a function that runs a block on it, by index; or None to call the blocks."""
        if not (stack.training and torch.is_grad_enabled()) or tokens.cache is not None or torch.is_anomaly_enabled():
            return None
        if stack.block_arguments(0):
            return None  # A snapshot would miss the weights that a block borrows.
        blocks = stack.active_blocks
        checkpointed = [block for block in blocks if getattr(block, "gradient_checkpointing", False)]
        frame = frame_for(stack.config, x, tokens, CHECKPOINTED_ALLOWANCE if checkpointed else PLAIN_ALLOWANCE)
        if frame is None or not all(map(_has_plain_checkpointing, checkpointed)):
            return None
        if (recorder := self.recorder_for(stack)) is None:
            return None
        snapshots = self.snapshots = self.snapshots or [Snapshot(block) for block in blocks]
        if max(sum(weight.nbytes for weight in snapshot.weights) for snapshot in snapshots) > MAX_GRADIENT_BYTES:
            return None

        assert tokens.sequences is not None
        records = tokens.router_logits is not None
        key = recorder, frame, records, is_autocast(x) and product_dtype(x)
        with self.lock:
            passes = self.entries.get(key)
            if passes is None:
                passes = Passes(
                    FixedTokens(frame, [block.mixer for block in blocks]), stack.rotary, recorder, self.lock
                )
            self.keep(key, passes, MAX_SIZES, recorder.memory_budget)
        layout, count = passes.tokens.describe(tokens, x.device), len(tokens.sequences.real)

        def call(index: int, x: Tensor) -> Any:
            snapshot = snapshots[index]
            x, *logits = GraphedBlock.apply(BlockCall(passes, layout, snapshot, records), x, *snapshot.weights)
            return (x, logits[0][:count]) if logits else x

        return layout.fill_up(x)[None], call
