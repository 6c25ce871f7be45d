"""Tokens and numbers as short text."""

import math

from mechmask.stats import Estimate
from mechmask.terminal.text import visible

__all__ = ["capitalised", "marked", "number", "percent", "visible", "with_interval"]


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def marked(token: str, protected: bool) -> str:
    return f"⟦{token}⟧" if protected else token


def percent(share: float) -> str:
    """Only exactly none and exactly all are shown as 0% and 100%."""
    if 0 < share < 0.001 or 0.999 < share < 1 - 1e-9:
        return "<0.1%" if share < 0.5 else ">99.9%"
    return f"{share:.1%}".replace(".0%", "%")


def number(value: float) -> str:
    return "undefined" if math.isnan(value) else f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def with_interval(estimate: Estimate, as_percent: bool = True) -> str:
    show = percent if as_percent else number
    return show(estimate.value) + (
        "" if math.isnan(estimate.low) else f" ({show(estimate.low)} to {show(estimate.high)})"
    )
