"""`Dataset.tokenize`: replaces a column of text or chat messages with token ids."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from stoker.dataset.config import with_view
from stoker.dataset.node import View, bad_sample
from stoker.dataset.request import Request, Table
from stoker.features.base import Feature, to_rows
from stoker.features.nested import Sequence as SequenceFeature
from stoker.features.values import Value
from stoker.tokenizing.tokenizer import Tokenizer

_IDS = SequenceFeature(Value("int32"))


@dataclass(frozen=True, eq=False)
class Tokenize(View):
    """Replaces one of the child's fields with its tokens."""

    tokenizer: Tokenizer
    column: str

    @property
    def outputs(self) -> list[str]:
        """The fields that this node adds."""
        return ["input_ids"]

    @property
    def features(self) -> Mapping[str, Feature]:
        known = self.child.features
        return {**{n: f for n, f in known.items() if n != self.column}, "input_ids": _IDS}

    def identity(self) -> Any:
        return ["tokenize", self.column, self.tokenizer.digest, self.child.identity()]

    def cache_key(self) -> Any:
        return self.column, self.tokenizer.digest

    def config(self) -> dict[str, Any]:
        return with_view(
            self.child.config(), "tokenize", column=self.column, tokenizer=self.tokenizer.digest
        )

    def forward(self, request: Request) -> Request:
        if request.fields is None:
            return request
        fields = [self.column if name == "input_ids" else name for name in request.fields]
        return replace(request, fields=fields)

    def fetch(self, request: Request) -> Table:
        if request.fields is not None and "input_ids" not in request.fields:
            return super().fetch(request)
        table = self.child.fetch_decoded(self.forward(request))
        texts = to_rows(table.features[self.column], table.columns.pop(self.column))
        errors: dict[int, Exception] = {}
        for index, text in enumerate(texts):
            if text is None:
                record = self.describe(int(request.rows[table.slots[index]]), request.shuffle)
                errors[index] = bad_sample(record, self.column, "it is null")
        with request.runtime.timed("decode"):
            table.columns["input_ids"] = self.tokenizer.encode([text or "" for text in texts])
        table.features = {**table.features, "input_ids": _IDS}
        table.keep(list(table.columns) if request.fields is None else request.fields)
        table.drop(errors)
        return table
