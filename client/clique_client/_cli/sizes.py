"""Byte counts as people type and read them. Every unit is a power of 1024, as in nccl-tests."""

import re
from fractions import Fraction

_PREFIXES = "KMGT"
_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(?:([KMGT])(?:I?B)?|B)?", re.ASCII | re.IGNORECASE)


def parse_size(text: str) -> int:
    """The bytes in '4096', '4K', '4KiB', '4kb' or '1.5M'. Anything else is a `ValueError`."""
    match = _SIZE.fullmatch(text.strip())
    if match is None:
        raise ValueError(f"{text!r} is not a size; write it like 4096, 4K, 4KiB or 1.5M")
    number, prefix = match.groups()
    power = _PREFIXES.index(prefix.upper()) + 1 if prefix else 0
    size = Fraction(number) * (1 << 10 * power)
    if size.denominator != 1:
        raise ValueError(f"{text!r} is not a whole number of bytes")
    return size.numerator


def format_size(size: int) -> str:
    """The size in the largest unit that divides it, so that `parse_size` gives it back."""
    unit = "B"
    for prefix in _PREFIXES:
        if size == 0 or size % 1024:
            break
        size, unit = size // 1024, f"{prefix}iB"
    return f"{size} {unit}"
