"""Masks, boxes and keypoints, which follow every geometric step of their picture."""

from stoker.features.follow.boxes import Boxes
from stoker.features.follow.keypoints import Keypoints
from stoker.features.follow.mask import Mask

__all__ = ["Boxes", "Keypoints", "Mask"]
