"""The gradients of attention, by two kernels that each own what they write, so that no sum depends on timing.

One holds queries and goes through their keys; the other holds keys and goes through their queries. The second
computes its scores keys first: on Hopper, Triton can miscompile a product whose operand is a transposed product.
"""

from ..launch import await_inputs, dot, tl, triton
from .tiles import LOG2_E, load_channels, load_head, scores_of


@triton.jit
def _zero_head(ROWS: tl.constexpr, D1: tl.constexpr, D2: tl.constexpr) -> tl.tuple:
    if D2 == 0:
        return (tl.zeros([ROWS, D1], tl.float32),)
    else:
        return tl.zeros([ROWS, D1], tl.float32), tl.zeros([ROWS, D2], tl.float32)


@triton.jit
def _add_heads(total: tl.tuple, weights: tl.tensor, heads: tl.tuple) -> tl.tuple:
    """total + weights @ heads."""
    weights = weights.to(heads[0].dtype)
    if len(total) == 1:
        return (dot(weights, heads[0], total[0]),)
    else:
        return dot(weights, heads[0], total[0]), dot(weights, heads[1], total[1])


@triton.jit
def _store_head(rows: tl.tensor, is_there: tl.tensor, head: tl.tuple, scale: float, SIZE: tl.constexpr) -> None:
    for part in tl.static_range(len(head)):
        channels = part * head[0].shape[1] + tl.arange(0, head[part].shape[1])[None, :]
        tl.store(rows[:, None] + channels, head[part] * scale, is_there[:, None] & (channels < SIZE))


@triton.jit
def _weights(rows: tl.tuple, columns: tl.tuple, visible: tl.tensor, log_sum: tl.tensor, scale: float) -> tl.tensor:
    return tl.exp2(tl.where(visible, scores_of(rows, columns) * (scale * LOG2_E) - log_sum, float("-inf")))


@triton.jit
def _add_keys(total: tl.tuple, held: tl.tuple, k: tl.tuple, v: tl.tensor, visible: tl.tensor, scale: float) -> tl.tuple:
    query, grad, log_sum, mean = held
    weights = _weights(query, k, visible, log_sum[:, None], scale)
    return _add_heads(total, weights * (scores_of((grad,), (v,)) - mean[:, None]), k)


@triton.jit(do_not_specialize=["query_count"])
def query_gradients(
    inputs: tl.tuple,
    strides: tl.tuple,
    sinks: tl.tuple,
    firsts: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    out_grad: tl.tensor,
    log_sums: tl.tensor,
    q_grad: tl.tensor,
    summaries: tl.tensor,
    query_count: int,
    scale: float,
    SINK_KEYS: tl.constexpr,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    D: tl.constexpr,
    D1: tl.constexpr,
    D2: tl.constexpr,
    DV: tl.constexpr,
    BV: tl.constexpr,
    HELD: tl.constexpr,
    STREAMED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Also fills `summaries` [H, 2, N]: each softmax's log sum, and the weighted mean of its weights' gradients."""
    head = tl.program_id(0) % HEADS
    group = head // (HEADS // GROUPS)
    wanted = (tl.num_programs(0) - 1 - tl.program_id(0)) // HEADS * HELD + tl.arange(0, HELD)
    queries, is_query = tl.minimum(wanted, query_count - 1).to(tl.int64), wanted < query_count
    rows = queries * HEADS + head
    await_inputs(PDL)
    first, end = tl.load(firsts + queries), tl.load(ends + queries)
    grad = load_channels(out_grad + rows * DV, None, 0, BV, DV)
    mean = tl.sum(grad.to(tl.float32) * load_channels(out + rows * DV, None, 0, BV, DV).to(tl.float32), 1)
    log_sum = tl.load(log_sums + rows)
    summaries += 2 * head.to(tl.int64) * query_count
    tl.store(summaries + wanted, log_sum, is_query)
    tl.store(summaries + query_count + wanted, mean, is_query)

    held = load_head(inputs[0] + queries * strides[0] + head * strides[1], None, D, D1, D2), grad, log_sum, mean
    total = _zero_head(HELD, D1, D2)
    if SINK_KEYS > 0:
        for start in tl.range(0, SINK_KEYS, STREAMED, num_stages=1):
            keys = start + tl.arange(0, STREAMED)
            k = load_head(sinks[1] + (keys * GROUPS + group) * D, keys < SINK_KEYS, D, D1, D2)
            v = load_channels(sinks[2] + (keys * GROUPS + group) * DV, keys < SINK_KEYS, 0, BV, DV)
            total = _add_keys(total, held, k, v, (keys < SINK_KEYS)[None, :], scale)
    stop = tl.max(end)
    for start in range(tl.min(first), stop, STREAMED):
        keys = start + tl.arange(0, STREAMED)
        k = load_head(inputs[1] + keys.to(tl.int64) * strides[2] + group * strides[3], keys < stop, D, D1, D2)
        v = load_channels(inputs[2] + keys.to(tl.int64) * strides[4] + group * strides[5], keys < stop, 0, BV, DV)
        total = _add_keys(total, held, k, v, (first[:, None] <= keys[None, :]) & (keys[None, :] < end[:, None]), scale)
    _store_head(q_grad + rows * D, is_query, total, scale, D)


@triton.jit(do_not_specialize=["query_count", "key_count"])
def key_gradients(
    inputs: tl.tuple,
    strides: tl.tuple,
    firsts: tl.tensor,
    ends: tl.tensor,
    out_grad: tl.tensor,
    summaries: tl.tensor,
    k_grad: tl.tensor,
    v_grad: tl.tensor,
    query_count: int,
    key_count: int,
    scale: float,
    SHARES: tl.constexpr,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    D: tl.constexpr,
    D1: tl.constexpr,
    D2: tl.constexpr,
    DV: tl.constexpr,
    BV: tl.constexpr,
    HELD: tl.constexpr,
    STREAMED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Key m is seen by the queries `firsts[m] <= n < ends[m]`.

    The heads are dealt into `SHARES` runs, each within a group. Either gradient, [M, SHARES, size], may be None.
    """
    RUN: tl.constexpr = HEADS // SHARES
    share = tl.program_id(0) % SHARES
    group = share // (SHARES // GROUPS)
    wanted = tl.program_id(0) // SHARES * HELD + tl.arange(0, HELD)
    keys = tl.minimum(wanted, key_count - 1).to(tl.int64)
    await_inputs(PDL)
    first, end = tl.load(firsts + keys), tl.load(ends + keys)
    k = load_head(inputs[1] + keys * strides[2] + group * strides[3], None, D, D1, D2)
    v = load_head(inputs[2] + keys * strides[4] + group * strides[5], None, DV, BV, 0)
    k_total, v_total = _zero_head(HELD, D1, D2), _zero_head(HELD, BV, 0)
    origin, stop = tl.min(first), tl.max(end)
    for step in range(tl.cdiv(stop - origin, STREAMED) * RUN):
        head, queries = share * RUN + step % RUN, origin + step // RUN * STREAMED + tl.arange(0, STREAMED)
        is_query = queries < stop
        q = load_head(inputs[0] + queries.to(tl.int64) * strides[0] + head * strides[1], is_query, D, D1, D2)
        grad = load_head(out_grad + (queries.to(tl.int64) * HEADS + head) * DV, is_query, DV, BV, 0)
        summary = summaries + 2 * head.to(tl.int64) * query_count + queries
        visible = (first[:, None] <= queries[None, :]) & (queries[None, :] < end[:, None])
        weights = _weights(k, q, visible, tl.load(summary, is_query, 0.0)[None, :], scale)
        if v_grad is not None:
            v_total = _add_heads(v_total, weights, grad)
        if k_grad is not None:
            mean = tl.load(summary + query_count, is_query, 0.0)
            k_total = _add_heads(k_total, weights * (scores_of(v, grad) - mean[None, :]), q)
    if v_grad is not None:
        _store_head(v_grad + (keys * SHARES + share) * DV, wanted < key_count, v_total, 1.0, DV)
    if k_grad is not None:
        _store_head(k_grad + (keys * SHARES + share) * D, wanted < key_count, k_total, scale, D)
