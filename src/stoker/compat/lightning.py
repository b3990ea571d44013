"""Loaders under the `Trainer` of the `lightning` package."""

from stoker.compat.callback import LoaderHooks
from stoker.errors import require

__all__ = ["LoaderCallback"]


class LoaderCallback(LoaderHooks, require("lightning.pytorch", "lightning").Callback):  # type: ignore[misc]
    """Keeps the trainer and its `stoker.Loader`s in step. Every `Trainer` gets one by itself."""
