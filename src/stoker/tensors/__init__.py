"""Converts NumPy arrays to torch or JAX tensors, and moves them to a device."""

from typing import Any

from stoker.errors import check_choice
from stoker.tensors.base import Formatter
from stoker.tensors.jax import JaxFormatter
from stoker.tensors.torch import TorchFormatter
from stoker.tensors.transformers import TransformersFormatter

_FORMATTERS: dict[str, type[Formatter]] = {
    "numpy": Formatter,
    "torch": TorchFormatter,
    "jax": JaxFormatter,
    "transformers": TransformersFormatter,
}


def formatter(name: str, options: dict[str, Any]) -> Formatter:
    """Returns the formatter for `Dataset.with_format(name, **options)`."""
    check_choice("format", name, _FORMATTERS)
    return _FORMATTERS[name].create(options)
