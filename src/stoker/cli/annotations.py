"""The arguments that name a dataset's masks, boxes and keypoints."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import click

import stoker
from stoker.cli.guess import put
from stoker.errors import OptionError
from stoker.features.base import Feature
from stoker.features.follow.boxes import FORMATS
from stoker.features.follow.links import resolve

ANNOTATION_ARGUMENTS = [
    click.option("--mask", "masks", metavar="FIELD", multiple=True, help="A field of masks."),
    click.option("--boxes", metavar="FIELD", help="A field of boxes, such as objects.bbox."),
    click.option("--box-format", type=click.Choice(FORMATS), help="How boxes are stored."),
    click.option("--labels", metavar="A,B", help="The lists with an item for each box."),
    click.option("--unrelated", metavar="A,B", help="The lists that are not about the boxes."),
    click.option("--keypoints", metavar="FIELD", help="A field of keypoints."),
    click.option("--normalized", is_flag=True, help="Coordinates are fractions, not pixels."),
    click.option(
        "--frame", type=click.Choice(["stored", "upright"]), help="Before or after the EXIF turn."
    ),
    click.option("--follow", metavar="FIELD", help="The annotated picture, if there are several."),
]


@dataclass(frozen=True)
class AnnotationArgs:
    """The command-line arguments that say which fields follow a picture."""

    masks: tuple[str, ...]
    boxes: str | None
    box_format: Any
    labels: str | None
    unrelated: str | None
    keypoints: str | None
    normalized: bool
    frame: Any
    follow: str | None

    def add_to(
        self,
        overrides_of: Callable[[Mapping[str, Feature]], dict[str, Any]],
        features: Mapping[str, Feature],
    ) -> dict[str, Any]:
        """Returns the overrides that a function makes for the pictures, and the annotations."""
        if not self.boxes and (self.box_format or self.labels or self.unrelated):
            raise OptionError("--box-format, --labels and --unrelated need --boxes.")
        if not (self.masks or self.boxes or self.keypoints):
            if self.normalized or self.frame or self.follow:
                raise OptionError("Name the annotations with --mask, --boxes or --keypoints.")
            return overrides_of(features)
        follow = self.follow or self._only_picture(features)
        is_undeclared = follow in features and features[follow].kind != "pixels"
        overrides: dict[str, Any] = {follow: stoker.Image()} if is_undeclared else {}
        overrides |= overrides_of({**features, **overrides})
        for name, follower in self._followers(follow).items():
            put(overrides, resolve(stoker.Struct(features), name, "the annotations"), follower)
        return overrides

    def _only_picture(self, features: Mapping[str, Feature]) -> str:
        pictures = [n for n, f in features.items() if f.kind == "pixels" and n not in self.masks]
        if len(pictures) != 1:
            raise OptionError("Name the field of the annotated picture with --follow.")
        return pictures[0]

    def _followers(self, follow: str) -> dict[str, Feature]:
        frame: Any = self.frame or "stored"
        followers: dict[str, Feature] = dict.fromkeys(self.masks, stoker.Mask(follow, frame=frame))
        if self.boxes:
            followers[self.boxes] = stoker.Boxes(
                follow,
                self.box_format or "xyxy",
                self.labels.split(",") if self.labels else (),
                normalized=self.normalized,
                unrelated=self.unrelated.split(",") if self.unrelated else (),
                frame=frame,
            )
        if self.keypoints:
            followers[self.keypoints] = stoker.Keypoints(
                follow, normalized=self.normalized, frame=frame
            )
        return followers
