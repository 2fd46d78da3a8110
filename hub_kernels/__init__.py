"""Ops at fused boundaries. Each folder has a PyTorch `reference`, a Triton `kernel` and the entry point `op`.

Shape letters: B rows of the batch, T tokens per row, N tokens in all, S sequences, D model width,
H query heads, G key-value heads, d head size, E experts, K experts per token, I inner width, V vocabulary.
"""
