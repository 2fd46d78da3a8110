"""What caches and padding must not change: each row alone, unpadded, in one uncached forward."""

import torch

from tests.cases import assert_close


def plain_logits(model, ids):
    return model(ids[None], use_cache=False).logits[0]


def assert_rows_match(model, logits, ids, mask=None):
    """`logits` [B, n, V] are those of the last n columns of `ids`; only real tokens are compared."""
    real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.bool()
    for row_logits, row_ids, row_real in zip(logits, ids, real, strict=True):
        found = row_logits[row_real[-len(row_logits) :]]
        if len(found):
            assert_close(found, plain_logits(model, row_ids[row_real])[-len(found) :])


def assert_greedy(model, sequences, mask, new_tokens):
    """The columns after `mask` are `new_tokens` greedy tokens of each row alone."""
    assert sequences.shape[1] == mask.shape[1] + new_tokens
    for row, real in zip(sequences, with_ones(mask, new_tokens).bool(), strict=True):
        logits = plain_logits(model, row[real][:-1])[-new_tokens:]
        assert_close(logits.gather(1, row[-new_tokens:, None])[:, 0], logits.amax(1))


def with_ones(mask, columns):
    return torch.cat([mask, mask.new_ones(len(mask), columns)], dim=1)


def left_padding(lengths):
    return (torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]).long()
