"""Support for the `Trainer` of the `lightning` package."""

from stoker.compat.callback import LoaderHooks
from stoker.errors import require

__all__ = ["LoaderCallback"]


class LoaderCallback(LoaderHooks, require("lightning.pytorch", "lightning").Callback):  # type: ignore[misc]
    """Keeps a Lightning `Trainer` and its Stoker loaders at the same epoch and step.

    Lightning adds this callback to every `Trainer` through an entry point, so you need not pass
    it. Passing it as well is harmless. It takes no arguments, and does the following:

    - It saves the training loaders' states in each checkpoint, and resumes at the next sample,
      even on another number of ranks.
    - It starts each validation, test or prediction run at the beginning of its loader.
    - It keeps `batch.ids` and `batch.valid` under precisions such as `"bf16-true"`.
    - It gives the ranks of one tensor-parallel group the same batches.

    Raises:
        StateError: During `fit`, if the checkpoint was saved on other data or with another number
            of training loaders.

    Example:
        >>> import lightning
        >>> from stoker.compat.lightning import LoaderCallback
        >>> trainer = lightning.Trainer(accelerator="cpu", logger=False)
        >>> any(isinstance(callback, LoaderCallback) for callback in trainer.callbacks)
        True
    """
