"""Attention of many tokens, each over its own range of keys."""
