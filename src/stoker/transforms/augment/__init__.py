"""Which operations of `stoker.augment` each picture gets, chosen before any pixel is decoded."""

from stoker.transforms.augment.policy import Policy
from stoker.transforms.augment.steps import Steps

__all__ = ["Policy", "Steps"]
