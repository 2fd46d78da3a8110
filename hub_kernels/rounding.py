"""Rounding up of sizes, for code that must also import without Triton."""


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(at_least: int, floor: int = 1) -> int:
    return max(floor, 1 << (at_least - 1).bit_length())
