"""How the report writes a number."""

from typing import Optional


def format_number(value: Optional[float]) -> str:
    """Four significant digits, with counts written out in full."""
    if value is None:
        return "undefined"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value + 0.0:.4g}"
