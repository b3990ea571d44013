"""Stoker's torch format as a format of Hugging Face `datasets`, under the name "stoker"."""

from __future__ import annotations

from typing import Any

import numpy as np
from datasets.features.features import Features, require_decoding
from datasets.formatting import TensorFormatter

from stoker import tensors
from stoker.columns import Blobs, Ints
from stoker.dataset.node import bad_sample
from stoker.features.base import Context, Raw, decode, to_batch, to_rows
from stoker.features.file_places import holds_media, places_of, with_files
from stoker.formats.arrow.chunks import to_column
from stoker.formats.arrow.schema import feature_of
from stoker.storage.references import unrestricted


def _load(paths: Blobs, rows: Ints, context: Context, may_be_content: bool) -> Blobs:
    found = unrestricted().find(paths)
    for index, reason in found.problems.items():
        context.reject(index, reason)
    return found.read(context.runtime)


class StokerFormatter(TensorFormatter):
    """Decodes and converts the rows of one look-up. `datasets` creates a new one for each."""

    def __init__(self, features: Any = None, token_per_repo_id: Any = None, **options: Any) -> None:
        super().__init__(features=features, token_per_repo_id=token_per_repo_id)
        self._formatter = tensors.formatter("torch", options)

    def _format(self, table: Any, name: str, row: bool = False) -> Any:
        def reject(index: int, reason: str) -> None:
            raise bad_sample(f"Row {index} of those asked for", name, reason)

        array, description = table[name], None
        # Only features that decode are converted. Converting a long list of class names is slow.
        if self.features and require_decoding(self.features.get(name)):
            description = Features({name: self.features[name]}).to_dict()[name]
        feature = feature_of(array.type, description)
        context = Context(reject, lambda: np.zeros(len(array), np.uint64), channels_first=True)
        # Rows that were selected by index arrive as one chunk for each row.
        column = to_column(array.combine_chunks() if array.num_chunks == len(array) > 1 else array)
        if holds_media(feature) and (places := places_of(feature, feature, is_declared=True)):
            column = with_files(places, column, np.arange(len(array)), context, _load)
        column = decode(feature, column, context)
        value = to_rows(feature, column)[0] if row else to_batch(feature, column)
        return self._formatter(value, feature, name)

    def format_row(self, pa_table: Any) -> dict[str, Any]:
        return {name: self._format(pa_table, name, row=True) for name in pa_table.column_names}

    def format_column(self, pa_table: Any) -> Any:
        return self._format(pa_table, pa_table.column_names[0])

    def format_batch(self, pa_table: Any) -> dict[str, Any]:
        return {name: self._format(pa_table, name) for name in pa_table.column_names}

    def recursive_tensorize(self, data_struct: Any) -> Any:
        """Converts a row that an `IterableDataset` holds as Python objects."""
        return {name: self._formatter(value, Raw(), name) for name, value in data_struct.items()}
