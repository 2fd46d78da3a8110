"""Packed weights as an ordinary matrix, for the products that go to cuBLAS."""
