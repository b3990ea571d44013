"""Hugging Face's `Trainer`, and TRL's `SFTTrainer` and `DPOTrainer`, for Stoker's loaders."""

import lazy_loader as _lazy

# The names are imported on first use, so that `Trainer` does not need TRL.
__getattr__, __dir__, __all__ = _lazy.attach_stub(__name__, __file__)
