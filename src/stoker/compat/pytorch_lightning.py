"""Support for the `Trainer` of the `pytorch_lightning` package."""

from stoker.compat.callback import LoaderHooks
from stoker.errors import require


class LoaderCallback(LoaderHooks, require("pytorch_lightning", "lightning").Callback):  # type: ignore[misc]
    """The same callback as in `stoker.compat.lightning`. An entry point adds it to trainers."""
