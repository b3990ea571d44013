from .trainer import LoaderMixin, Trainer
from .trl import DPOTrainer, SFTTrainer

__all__ = ["DPOTrainer", "LoaderMixin", "SFTTrainer", "Trainer"]
