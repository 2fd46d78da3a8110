"""Kernels from the Hub, and this package's kernels as a Hub repository."""
