"""The language head and its cross-entropy, without all the logits."""
