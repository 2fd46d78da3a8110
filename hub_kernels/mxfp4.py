"""Products with MXFP4 weights that stay packed.

Sixteen bits hold the codes of four columns. Taking code j out of every word gives the columns 4c + j with no
shuffling, so the input is *dealt* to match: its column 4c + j stands at j * K / 4 + c.
"""

from .launch import dot, tl, triton

# A multiplication moves a code's sign to bit 15 and its other bits to the low end of a bfloat16's exponent, for
# two words at once. That is its value times 2^-126, exactly.
DECODE = (
    "{{ .reg .b32 t, z; shr.u32 t, $1, {shift}; and.b32 t, t, {mask}; mul.lo.u32 t, t, {spread}; "
    "and.b32 t, t, 0x81C081C0; mov.b32 z, 0x80008000; fma.rn.bf16x2 $0, t, $2, z; }}"
)
DECODERS = tl.constexpr(
    tuple(
        DECODE.format(shift=8 * (code // 2), mask=0x000F000F << 4 * (code % 2), spread=0x1040 >> 4 * (code % 2))
        for code in range(4)
    )
)
# Of the missing 2^126, the scales make up this much and the finished sum the rest; neither can overflow.
SCALE_BOOST = tl.constexpr(62)


@triton.jit
def _code_values(codes: tl.tensor) -> tl.tensor:
    """The low four bits as float32, by the same multiplication."""
    bits = ((codes.to(tl.uint32) & 15) * 0x10400000) & 0x81C00000
    return bits.to(tl.float32, bitcast=True) * 2.0**126


@triton.jit
def _scale_values(exponents: tl.tensor) -> tl.tensor:
    return (exponents.to(tl.int32) << 23).to(tl.float32, bitcast=True)


@triton.jit
def unpack_mxfp4(packed: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Bytes [rows, n] and their scales [rows, n / 16] as float32 [rows, 2n]."""
    blocks = tl.reshape(
        tl.join(_code_values(packed), _code_values(packed >> 4)), [scales.shape[0], scales.shape[1], 32]
    )
    return tl.reshape(blocks * _scale_values(scales)[:, :, None], [packed.shape[0], 2 * packed.shape[1]])


@triton.jit
def _load_exponents(scale_rows: tl.tensor, start: int, ends: tl.tensor, BK: tl.constexpr) -> tl.tensor:
    blocks = start // 32 + tl.arange(0, BK // 32)[None, :]
    return tl.load(scale_rows[:, None] + blocks, blocks < ends // 32, 0)


@triton.jit
def mxfp4_product(
    x_rows: tl.tensor,
    rows: tl.tensor,
    scale_rows: tl.tensor,
    K: tl.constexpr,
    BK: tl.constexpr,
    SEGMENTS: tl.constexpr,
    IS_COMPILED: tl.constexpr,
) -> tl.tensor:
    """Float32 [tokens, rows], for dealt tokens.

    With several segments, token t and row r each cover only segment `t % SEGMENTS` or `r % SEGMENTS` of the columns.
    """
    dtype: tl.constexpr = x_rows.dtype.element_ty
    is_native: tl.constexpr = IS_COMPILED and dtype == tl.bfloat16
    BN: tl.constexpr = rows.shape[0]
    SPAN: tl.constexpr = (K + SEGMENTS * BK - 1) // (SEGMENTS * BK) * BK
    row_ends, x_ends = K, K
    if SEGMENTS > 1:
        row_starts, x_starts = tl.arange(0, BN) % SEGMENTS * SPAN, tl.arange(0, x_rows.shape[0]) % SEGMENTS * SPAN
        rows, scale_rows, x_rows = rows + row_starts // 2, scale_rows + row_starts // 32, x_rows + x_starts // 4
        row_ends, x_ends = tl.maximum(K - row_starts, 0)[:, None], tl.maximum(K - x_starts, 0)[None, :]
    rows = tl.multiple_of(rows.to(tl.pointer_type(tl.uint16)), 16)
    total = tl.zeros([BN, x_rows.shape[0]], tl.float32)
    # Scales are too narrow for Triton's own pipelining, so they are loaded one iteration ahead.
    following = _load_exponents(scale_rows, 0, row_ends, BK)
    for start in range(0, SPAN, BK):
        places = tl.multiple_of(start // 4, BK // 4) + tl.arange(0, BK // 4)
        words = tl.load(rows[:, None] + places[None, :], places[None, :] < row_ends // 32 * 8, 0)
        exponents, following = following, _load_exponents(scale_rows, start + BK, row_ends, BK)
        if is_native:
            scales = (tl.minimum(exponents.to(tl.int16) + SCALE_BOOST, 255) << 7).to(tl.int16)
        else:
            scales = _scale_values(exponents)
        scales = tl.reshape(tl.broadcast_to(scales[:, :, None], [BN, BK // 32, 8]), [BN, BK // 4])
        for code in tl.static_range(4):
            x = tl.load(x_rows[None, :] + (code * (K // 4) + places)[:, None], places[:, None] < x_ends // 32 * 8, 0.0)
            if is_native:
                values = tl.inline_asm_elementwise(DECODERS[code], "=r,r,r", [words, scales], tl.bfloat16, True, 2)
            else:
                values = (_code_values(words >> (4 * code)) * scales).to(dtype)
            total = dot(values, x, total)
    return tl.trans(total) * (2.0 ** (126 - SCALE_BOOST) if is_native else 1.0)


@triton.jit
def repeat_rows(rows: tl.tensor, SEGMENTS: tl.constexpr) -> tl.tensor:
    """Each row once for each of its segments."""
    return tl.reshape(tl.broadcast_to(rows[:, None], [rows.shape[0], SEGMENTS]), [rows.shape[0] * SEGMENTS])


@triton.jit
def join_segments(result: tl.tensor, SEGMENTS: tl.constexpr) -> tl.tensor:
    """[1, rows] for one token, whose segments took the places of tokens in `mxfp4_product`."""
    is_matched = tl.arange(0, result.shape[0])[:, None] == tl.arange(0, result.shape[1])[None, :] % SEGMENTS
    parts = tl.sum(tl.where(is_matched, result, 0.0), 0)
    return tl.sum(tl.reshape(parts, [1, result.shape[1] // SEGMENTS, SEGMENTS]), 2)
