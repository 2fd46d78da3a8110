"""The derivatives of the gated activations, for the kernels of backward passes."""

from ..launch import tl, triton


@triton.jit
def gated_slopes(
    gate: tl.tensor, up: tl.tensor, KIND: tl.constexpr, LIMIT: tl.constexpr, ALPHA: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The derivatives of act(gate) * up by `gate` and by `up`, in float32."""
    if KIND == "clamped_swiglu":
        clamped = tl.minimum(gate, LIMIT)
        share = tl.sigmoid(ALPHA * clamped)
        by_gate = share * (1 + ALPHA * clamped * (1 - share)) * (tl.clamp(up, -LIMIT, LIMIT) + 1)
        return tl.where(gate <= LIMIT, by_gate, 0.0), tl.where(tl.abs(up) <= LIMIT, clamped * share, 0.0)
    elif KIND == "silu":
        share = tl.sigmoid(gate)
        return share * (1 + gate * (1 - share)) * up, gate * share
    elif KIND == "gelu":
        share = 0.5 * (1 + tl.erf(gate * 0.7071067811865476))
        return (share + gate * 0.3989422804014327 * tl.exp(-0.5 * gate * gate)) * up, gate * share
    else:
        is_open = gate >= LIMIT if KIND == "fatrelu" else gate > 0
        return tl.where(is_open, up, 0.0), tl.where(is_open, gate, 0.0)
