"""Loaders under the `Trainer` of the `pytorch_lightning` package."""

from stoker.compat.callback import LoaderHooks
from stoker.errors import require


class LoaderCallback(LoaderHooks, require("pytorch_lightning", "lightning").Callback):  # type: ignore[misc]
    """The package's entry point adds this to every `Trainer`."""
