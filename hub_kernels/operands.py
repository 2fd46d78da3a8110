"""The bundles of tensors and numbers that ops take."""

from typing import Literal, NamedTuple

from torch import Tensor


class Norm(NamedTuple):
    """x / rms(x) * (weight + offset), in float32."""

    weight: Tensor
    eps: float
    offset: float = 0.0
    cast_first: bool = False  # Round to the input's dtype before multiplying by the weight, as Llama does.


class Weight(NamedTuple):
    """A matrix [out, in] or a stack of them [E, out, in], in one of three formats.

    dense: `data` holds the values, with any strides.
    mxfp4: `data` is uint8 [..., out, in / 2], low nibble first; `scales` is uint8 [..., out, in / 32].
    fp8:   `data` is uint8 [..., out, in] holding E4M3; `scales` has one float per `block` of (rows, columns).
    """

    data: Tensor
    bias: Tensor | None = None
    scales: Tensor | None = None
    block: tuple[int, int] | None = None

    @property
    def format(self) -> Literal["dense", "mxfp4", "fp8"]:
        if self.scales is None:
            return "dense"
        return "mxfp4" if self.block is None else "fp8"

    @property
    def rows(self) -> int:
        return self.data.shape[-2]

    @property
    def columns(self) -> int:
        return self.data.shape[-1] * (2 if self.format == "mxfp4" else 1)


class Activation(NamedTuple):
    """How a gate and an up projection combine. `limit` is FATReLU's threshold or the SwiGLU clamp."""

    kind: str = "silu"  # silu, gelu, relu, fatrelu or clamped_swiglu
    limit: float = 0.0
    alpha: float = 1.0


class Rotation(NamedTuple):
    """Float32 tables [N, pairs] for the channels `start` to `start + 2 * pairs` of each head."""

    cos: Tensor
    sin: Tensor
    start: int = 0
    interleaved: bool = False  # Pair channels (2j, 2j + 1) rather than (j, j + pairs).


class Sinks(NamedTuple):
    """What every query attends to besides its tokens: a logit per head [H], or keys and values [count, G, d]."""

    logits: Tensor | None = None
    keys: Tensor | None = None
    values: Tensor | None = None


class Routing(NamedTuple):
    """Softmax routing weighs the chosen logits; sigmoid routing weighs their sigmoids, normalised on request."""

    top_k: int
    sigmoid: bool = False
    normalize: bool = True
    scale: float = 1.0


class LowRank(NamedTuple):
    """An update scale * b @ a to a stack of matrices, with `a` [E, r, in] and `b` [E, out, r] in any float dtype."""

    a: Tensor
    b: Tensor
    scale: float


class ExpertAdapters(NamedTuple):
    gate_up: LowRank
    down: LowRank


class ExpertWeights(NamedTuple):
    """`gate_up` [E, 2I, D] has the gate rows and then the up rows, or both interleaved. `down` is [E, D, I]."""

    gate_up: Weight
    down: Weight
    activation: Activation
    interleaved: bool = False
    adapters: tuple[ExpertAdapters, ...] = ()

    @property
    def has_contiguous_rows(self) -> bool:
        return self.gate_up.data.stride(-1) == self.down.data.stride(-1) == 1


class SharedExpert(NamedTuple):
    """An MLP that every token goes through, times sigmoid(`logit` [N, 1]) if given."""

    gate: Weight
    up: Weight
    down: Weight
    logit: Tensor | None = None


class DeltaWeights(NamedTuple):
    """The gated delta net between its projections. Channels are all queries, all keys, then all values."""

    conv: Tensor  # [channels, taps]
    a_log: Tensor  # [value heads]
    dt_bias: Tensor  # [value heads]
    norm: Tensor  # [value size]
    eps: float
    key_heads: int


NO_SINKS = Sinks()
