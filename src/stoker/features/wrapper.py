"""The base class of features that add a step to the decoding of another feature."""

from __future__ import annotations

from typing import Any

from stoker.columns import Column, Nullable, nullable
from stoker.features.base import Feature, Kind, to_batch, to_rows


class Wrapper(Feature):
    """A feature that leaves the batching of its decoded values to `output_feature`."""

    @property
    def output_feature(self) -> Feature:
        raise NotImplementedError

    @property
    def kind(self) -> Kind:
        return self.output_feature.kind

    def batch(self, column: Column) -> Any:
        return to_batch(self.output_feature, column)

    def rows(self, column: Column) -> list[Any]:
        return to_rows(self.output_feature, column)

    def batch_with_nulls(self, column: Nullable) -> Any:
        return self.batch(nullable(column.values, column.valid))

    def rows_with_nulls(self, column: Nullable) -> list[Any]:
        return self.rows(nullable(column.values, column.valid))

    def child(self, name: str) -> Feature:
        return self.output_feature.child(name)


def unwrapped(feature: Any) -> Any:
    """Returns the feature inside any number of wrappers."""
    while isinstance(feature, Wrapper):
        feature = feature.output_feature
    return feature
