"""Flattens nested settings and results."""

from collections.abc import Mapping
from typing import Any


def flatten_dict(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Joins nested keys with dots: {"data": {"source": x}} becomes {"data.source": x}."""
    flattened: dict[str, Any] = {}
    for key, value in tree.items():
        if type(value) is dict:
            flattened.update(flatten_dict(value, f"{prefix}{key}."))
        else:
            flattened[prefix + key] = value
    return flattened
