"""Integer rounding for the counts of lanes, threads and tiles."""


def floor_power_of_two(value: int) -> int:
    """Return the greatest power of two that is at most `value`, and at least 1."""
    return 1 << max(value, 1).bit_length() - 1


def ceil_power_of_two(value: int) -> int:
    """Return the least power of two that is at least `value`."""
    return 1 << (max(value, 1) - 1).bit_length()


def ceildiv(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceildiv(value, multiple) * multiple
