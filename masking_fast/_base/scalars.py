"""Checks on arguments that are single numbers. Each returns its argument as Python's own."""

import operator
from typing import Any


def positive(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or operator.index(value) < 1:
        raise ValueError(f"{name} must be a positive integer, got {value!r}")
    return operator.index(value)


def fraction(name: str, value: Any) -> float:
    return number(name, value, 0.0, 1.0, "between 0 and 1")


def number(name: str, value: Any, least: float, most: float, rule: str) -> float:
    if type(value) is float and least <= value <= most:
        return value
    value = unwrapped(value)
    if not isinstance(value, (float, int)) or not least <= value <= most:
        raise ValueError(f"{name} must be a number {rule}, got {value!r}")
    return float(value)


def unwrapped(value: Any) -> Any:
    """A scalar of numpy's or torch's as Python's own, unless it would lose its gradient."""
    constant = getattr(value, "ndim", None) == 0 and not getattr(value, "requires_grad", False)
    return value.item() if constant else value
