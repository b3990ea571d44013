"""`Dataset.mixup`: the node that mixes the samples of a batch in pairs, and their labels too."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker import _native, columns
from stoker.columns import Column, Ints, Nullable
from stoker.dataset.config import with_view
from stoker.dataset.node import Node, View, bad_sample, tree, unwrap_views
from stoker.dataset.ops.mapping import Mapped
from stoker.dataset.request import Request, Table, check_fields
from stoker.errors import OptionError, check_choice, check_count
from stoker.features.base import Feature
from stoker.features.follow.overrides import followed_fields
from stoker.features.image import Image, Views
from stoker.features.labels import ClassLabel
from stoker.features.video import Video
from stoker.order.keys import Keys, salted
from stoker.transforms.augment.checks import check_number

_DTYPES = ("uint8", "uint16", "float16", "float32", "float64")
_MAX_CHANNELS = 4
_MAX_ALPHA = 1e6
_MAX_CLASSES = 1 << 24
# A thread takes at least this many bytes of samples at a time.
_GRAIN_BYTES = 1 << 23


@dataclass(frozen=True)
class Targets(Feature):
    """The feature of labels that `mixup` has turned into a probability for each class."""

    num_classes: int
    # The labels' feature before mixing, by which a blend matches the classes of its sources.
    origin: Feature = field(repr=False, compare=False)

    @property
    def is_random(self) -> bool:
        return True


@dataclass(frozen=True)
class MixupOptions:
    """The options of `Dataset.mixup`, which are validated on creation."""

    alpha: float
    cutmix: float
    smoothing: float
    num_classes: int | None
    p: float
    switch: float
    mode: str

    def __post_init__(self) -> None:
        maxima = {"alpha": _MAX_ALPHA, "cutmix": _MAX_ALPHA, "smoothing": 1, "p": 1, "switch": 1}
        for name, maximum in maxima.items():
            object.__setattr__(self, name, check_number(name, getattr(self, name), 0, maximum))
        if self.num_classes is not None:
            check_number(
                "num_classes", check_count("num_classes", self.num_classes), 1, _MAX_CLASSES
            )
        check_choice("mode", self.mode, ["batch", "pair"])
        if self.p and not (self.alpha or self.cutmix):
            raise OptionError(
                "mixup needs alpha or cutmix above 0. To only smooth the labels, pass p=0."
            )


@dataclass(frozen=True, eq=False)
class Mixup(View):
    """Mixes the first good sample of a request with the last, the second with the last but one...

    Fillers are left out, so replacing a bad row changes no other row. This is why the node need
    not declare `depends_on_batch`.
    """

    image: str
    label: str
    options: MixupOptions

    def __post_init__(self) -> None:
        if self.image == self.label:
            raise OptionError("mixup takes two fields: the pictures, and then their labels.")
        if has_mixup(self.child):
            raise OptionError(
                "mixup can be applied only once, as it would pair the same samples again. To get "
                "both blends and boxes, pass alpha and cutmix to one call."
            )
        features = self.child.features
        if isinstance(features.get(self.image), Views):
            raise OptionError(f"mixup needs one picture in each row, but {self.image!r} has Views.")
        if self.image in followed_fields(features):
            raise OptionError(
                f"The masks, boxes or keypoints that follow {self.image!r} would not match it "
                "after mixup. Leave them out with select_columns first."
            )
        if not self.num_classes:
            raise OptionError(
                f"mixup needs num_classes=, since {self.label!r} is not a ClassLabel with names."
            )

    @cached_property
    def num_classes(self) -> int:
        label = self.child.features.get(self.label)
        while isinstance(label, Mapped):
            label = label.origin
        known = label.num_classes if isinstance(label, ClassLabel) else None
        return int(self.options.num_classes or known or 0)

    @cached_property
    def features(self) -> Mapping[str, Feature]:
        known = self.child.features
        return {**known, self.label: Targets(self.num_classes, known.get(self.label, Feature()))}

    @property
    def sliceable(self) -> bool:
        return False

    def cache_key(self) -> Any:
        return self.image, self.label, self.options

    def config(self) -> dict[str, Any]:
        settings = {**asdict(self.options), "num_classes": self.num_classes}
        return with_view(
            self.child.config(), "mixup", image=self.image, label=self.label, **settings
        )

    def _is_needed(self, request: Request) -> bool:
        return request.fields is None or not {self.image, self.label}.isdisjoint(request.fields)

    def forward(self, request: Request) -> Request:
        if request.fields is None or not self._is_needed(request):
            return request
        return replace(request, fields=[*dict.fromkeys([*request.fields, self.image, self.label])])

    def fetch(self, request: Request) -> Table:
        if not self._is_needed(request):
            return self.child.fetch(request)
        table = self.child.fetch_decoded(self.forward(request))
        if len(table.slots):
            check_fields([self.image, self.label], table.columns)
        for name in (self.image, self.label):
            if isinstance(column := table.columns.get(name), Nullable):
                self._reject(
                    table, request, name, ~column.valid, "it is null, so it cannot be mixed"
                )
        if len(table.slots):
            self._reject_bad_labels(table, request)
        if len(table.slots):
            self._mix(table, request)
        else:
            table.columns.setdefault(self.image, [])
            table.features.setdefault(self.image, Feature())
            table.columns[self.label] = np.empty((0, self.num_classes), np.float32)
        table.features[self.label] = self.features[self.label]
        table.keep(request.fields)
        return table

    def _reject(
        self, table: Table, request: Request, name: str, bad: NDArray[np.bool_], reason: str
    ) -> None:
        rows = request.rows[table.slots]
        table.drop(
            {
                index: bad_sample(self.describe(int(rows[index]), request.shuffle), name, reason)
                for index in np.flatnonzero(bad).tolist()
            }
        )

    def _reject_bad_labels(self, table: Table, request: Request) -> None:
        labels, classes = _as_array(table.columns[self.label]), self.num_classes
        if (
            labels is None
            or labels.dtype.kind not in "biuf"
            or labels.shape[1:] not in ((), (classes,))
        ):
            raise OptionError(
                f"mixup needs {self.label!r} to hold a class number, or {classes} probabilities, "
                "for each row. Decode names with stoker.ClassLabel(names), or convert it with map."
            )
        table.columns[self.label] = labels
        if labels.ndim == 1:
            good = (labels >= 0) & (labels < classes) & (labels == np.floor(labels))
            reason = f"mixup needs a class number from 0 to {classes - 1}. Check num_classes"
        else:
            good = ((labels >= 0) & (labels <= 1)).all(axis=1)
            reason = "mixup needs probabilities from 0 to 1"
        if not good.all():
            self._reject(table, request, self.label, ~good, reason)

    def _mix(self, table: Table, request: Request) -> None:
        keys = request.keys[table.slots]
        mixed = np.arange(len(keys))
        if request.fillers:
            mixed = mixed[~np.isin(keys, np.array(request.fillers, np.uint64))]
        half = len(mixed) // 2
        pairs = np.column_stack([mixed[:half], mixed[::-1][:half]])
        deciding = pairs[:, 0] if self.options.mode == "pair" else mixed[:1].repeat(half)
        pair_keys = salted(keys[deciding], "mixup", self.image)
        shares = self._mix_pictures(table, request, pairs, pair_keys)
        table.columns[self.label] = self._targets(table.columns[self.label], pairs, shares)

    def _mix_pictures(
        self, table: Table, request: Request, pairs: Ints, keys: Keys
    ) -> NDArray[np.float64]:
        """Mixes each pair of rows in place, and returns the share that each exchanged."""
        pictures = self._own_pictures(table)
        shape = self._shape(pictures.shape[1:], table.features[self.image], request.channels_first)
        rows = pictures.reshape(len(pictures), -1).view(np.uint8)
        options, shares = self.options, np.zeros(len(pairs))
        numbers = options.alpha, options.cutmix, options.p, options.switch

        def work(start: int, stop: int) -> None:
            # The pairs are nested, so each thread borrows two runs of rows that no other touches.
            (first, last), (inner_first, inner_last) = pairs[start], pairs[stop - 1]
            front, back = rows[first : inner_first + 1], rows[inner_last : last + 1]
            places = (pairs[start:stop] - (first, inner_last)).tolist()
            shares[start:stop] = _native.mix_pairs(
                front, back, places, keys[start:stop], pictures.dtype.name, shape, numbers
            )

        if len(pairs) and rows.size:
            with request.runtime.timed("decode"):
                request.runtime.spread(len(pairs), work, _GRAIN_BYTES // (2 * rows.shape[1]) + 1)
        return shares

    def _own_pictures(self, table: Table) -> NDArray[Any]:
        """Makes the table's pictures one array that nothing else refers to, and returns it."""
        holder, name, feature = table.columns, self.image, table.features[self.image]
        # With `return_crop`, audio or timestamps, the pixels are one entry of a dict.
        column = holder[name]
        if isinstance(column, list) and all(isinstance(row, dict) for row in column):  # After map.
            column = {key: [row.get(key) for row in column] for key in column[0]}
        if isinstance(column, dict) and column.keys() & {"image", "video"}:
            holder[name] = column = dict(column)
            holder, name = column, "image" if "image" in column else "video"
        pictures = _as_array(holder[name])
        if pictures is None or pictures.dtype.name not in _DTYPES:
            raise OptionError(
                f"mixup needs {self.image!r} to hold arrays of one shape on the CPU, with one of "
                f"the dtypes {', '.join(_DTYPES)}. For pictures, decode it first, as with "
                "stoker.Image(size=224). AspectSizes gives one shape only in a Loader's batches."
            )
        # Any other array could belong to the user, or be a view of a file.
        is_new = isinstance(holder[name], list) or isinstance(feature, Image | Video)
        if not (is_new and pictures.flags.carray and pictures.dtype.isnative):
            pictures = pictures.astype(pictures.dtype.name, order="C")
        holder[name] = pictures
        return pictures

    def _shape(
        self, shape: tuple[int, ...], feature: Feature, channels_first: bool
    ) -> tuple[int, int, int, int]:
        """Returns the planes, height, width and channels of a sample of this shape."""
        if len(shape) < 2:
            if self.options.cutmix and self.options.p:
                raise OptionError(
                    f"cutmix needs a height and a width, but the values of {self.image!r} have "
                    f"the shape {shape}. Pass cutmix=0."
                )
            return 1, 1, math.prod(shape), 1
        # The format says where the channels are, unless only the other axis is short enough.
        is_last = len(shape) > 2 and shape[-1] <= _MAX_CHANNELS
        if len(shape) > 2 and is_last == (shape[-3] <= _MAX_CHANNELS) and feature.kind == "pixels":
            is_last = not channels_first
        *planes, height, width, channels = shape if is_last else (*shape, 1)
        return math.prod(planes), height, width, channels

    def _targets(
        self, labels: NDArray[Any], pairs: Ints, shares: NDArray[np.float64]
    ) -> NDArray[np.float32]:
        """Returns each row's mixed and smoothed probabilities."""
        rows, smoothing = np.arange(len(labels)), self.options.smoothing
        partners, other = rows.copy(), np.zeros((len(labels), 1))
        partners[pairs], other[pairs, 0] = pairs[:, ::-1], shares[:, None] * (1 - smoothing)
        own = 1 - smoothing - other
        targets = np.full((len(labels), self.num_classes), smoothing / self.num_classes, np.float32)
        if labels.ndim == 1:
            classes = labels.astype(np.int64)
            targets[rows, classes] += own[:, 0]
            targets[rows, classes[partners]] += other[:, 0]
        else:
            targets += own * labels + other * labels[partners]
        return targets


def _as_array(column: Column) -> NDArray[Any] | None:
    """Returns a column as one array, or None if it has no such form."""
    array = column if hasattr(column, "shape") else columns.collate(columns.split(column))
    if columns.is_tensor(array) and array.is_cpu:
        array = columns.to_numpy(array)
    return array if isinstance(array, np.ndarray) else None


def has_mixup(node: Node) -> bool:
    return any(isinstance(step, Mixup) for step in tree(node))


def rejects_after_mixup(node: Node) -> bool:
    """Whether a row can turn out to be bad after it has been mixed into another."""
    return has_mixup(node) and not isinstance(unwrap_views(node)[1], Mixup)
