"""Checking that a value read from a file is laid out as its reader expects."""

import sys
from typing import Any

Shape = Any
"""A type; a tuple of types; `[shape]` for a list; `{"key": shape}` for required keys; `{str: shape}` for all keys."""

NUMBER = (int, float, type(None))
"""JSON has no NaN, so null stands for an undefined number."""

MOST_DEPTH = 50
"""Far deeper than anything that mechmask writes or reads, and far from Python's limit on recursion."""


def misfit(value: Any, shape: Shape) -> str | None:
    """Where `value` first departs from `shape`, as in "metrics.3.value", or None if it fits."""
    if not isinstance(shape, dict | list):
        overflows = isinstance(value, int) and abs(value) > sys.float_info.max
        return None if isinstance(value, shape) and not overflows else ""
    if isinstance(shape, list) and isinstance(value, list):
        parts = [(index, item, shape[0]) for index, item in enumerate(value)]
    elif isinstance(shape, list) or not isinstance(value, dict):
        return ""
    elif str in shape:
        parts = [(key, item, shape[str]) for key, item in value.items()]
    else:
        parts = [(key, value.get(key, ...), inner) for key, inner in shape.items()]
    for key, item, inner in parts:
        if (place := misfit(item, inner)) is not None:
            return f"{key}.{place}".rstrip(".")
    return None


def depth(value: Any) -> int:
    """How deep lists and dicts are nested. It uses no recursion, so any depth can be measured."""
    levels, level = 0, [value]
    while nested := [item for item in level if isinstance(item, dict | list)]:
        levels += 1
        level = [inner for item in nested for inner in (item.values() if isinstance(item, dict) else item)]
    return levels
