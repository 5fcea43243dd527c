"""Renders the Jinja templates in this package. All values are HTML-escaped."""

import base64
from pathlib import Path
from typing import Any

import jinja2

_GENERATOR_TAG = b'<meta name="generator" content="retrieval-jax">'  # Every template has it.


def render_template(name: str, **values: Any) -> bytes:
    """Returns the page `name` as UTF-8."""
    loader = jinja2.PackageLoader("retrieval_jax.reports", ".")
    template = jinja2.Environment(loader=loader, autoescape=True).get_template(name)
    return template.render(values).encode(errors="replace")


def is_generated_page(path: Path) -> bool:
    """Returns whether `path` was rendered from one of the templates, and so may be overwritten."""
    return _GENERATOR_TAG in path.read_bytes()


def to_data_uri(image_data: bytes, image_format: str = "jpeg") -> str:
    """Returns a `data:` URI that embeds an encoded image."""
    return f"data:image/{image_format};base64,{base64.b64encode(image_data).decode()}"
