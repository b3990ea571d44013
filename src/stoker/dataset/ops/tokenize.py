"""`Dataset.tokenize`: replaces columns of text or chat messages with token ids."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from stoker.columns import Ragged
from stoker.dataset.config import with_view
from stoker.dataset.node import Node, View, bad_sample
from stoker.dataset.ops.mapping import Mapped
from stoker.dataset.ops.tool_arguments import with_exact_arguments
from stoker.dataset.request import Request, Table, check_fields
from stoker.dataset.scan import scan_keys
from stoker.errors import DataError, OptionError
from stoker.features import nested
from stoker.features.base import Feature, decode, to_rows
from stoker.features.text import Text
from stoker.features.values import Value
from stoker.runtime import Runtime
from stoker.storage.files import digest
from stoker.tokenizing.documents import BadField, Chats, Document, checked_text, completions
from stoker.tokenizing.messages import is_chat_text, plain, to_tools
from stoker.tokenizing.tokenizer import Tokenizer

_IGNORED = -100  # The label that a loss leaves out.
_TOKENS = nested.Sequence(Value("int32"))
_SAMPLED_ROWS = 16
# Text under such a name may be chats that were saved as JSON. No other text is read to find out.
_CHAT_NAME = re.compile("message|conversation|chat|dialog|chosen|rejected|prompt", re.IGNORECASE)


def tokenize(
    node: Node,
    tokenizer: Tokenizer,
    columns: Sequence[str],
    prompt: str | None,
    template: str | os.PathLike[str] | None,
    tools: str | Sequence[Mapping[str, Any]] | None,
    variables: Mapping[str, Any] | None,
) -> Tokenize:
    """Returns the node that tokenizes these columns, after finding out whether they hold chats."""
    if not columns or prompt in columns:
        raise OptionError("tokenize needs at least one column, which must not be the prompt.")
    inputs = [*columns, *([prompt] if prompt else [])]
    has_options = template is not None or tools is not None or variables is not None
    known, sample = _sample(node, inputs, has_options or any(map(_CHAT_NAME.search, inputs)))
    values = {name: [row[name] for row in sample if row[name] is not None] for name in inputs}
    json_fields = [
        name for name in inputs if 2 * sum(map(is_chat_text, values[name])) > len(values[name])
    ]
    holds_chats = any(_holds_chats(name, known[name], values[name]) for name in inputs)
    chats = None
    if holds_chats or json_fields or (prompt and has_options):
        from stoker.tokenizing.chat import chat_templates  # It imports Jinja.

        templates = chat_templates(tokenizer, template, variables or {})
        chats = Chats(templates, _tools(tools, known), json_fields)
        hashes = [tokenizer.digest, *(each.digest for each in chats.templates)]
        tokenizer = replace(tokenizer, digest=digest(*map(str.encode, hashes)))
        if isinstance(chats.tools, str):
            inputs.append(chats.tools)
        node = with_exact_arguments(node, inputs)
    elif has_options:
        raise OptionError(
            f"template, tools and variables are for chats, but {columns[0]!r} holds text. "
            "Leave them out, or name the column of messages."
        )
    prefixes = [f"{column}_" for column in columns] if len(columns) > 1 else [""]
    kinds = ["input_ids", "labels"] if chats or prompt else ["input_ids"]
    outputs = {prefix + kind: _TOKENS for prefix in prefixes for kind in kinds}
    result = Tokenize(node, tokenizer, tuple(columns), prompt, chats, outputs)
    for name in outputs:
        if name in known and name not in result.inputs:
            raise OptionError(f"There is a field {name!r} already. Rename it or leave it out.")
    return result


def _sample(
    node: Node, names: Sequence[str], may_be_json: bool
) -> tuple[Mapping[str, Feature], list[dict[str, Any]]]:
    """Returns a node's features, and its first rows if the features do not tell text from chats."""
    known = node.features
    telling = (nested.Sequence,) if may_be_json else (nested.Sequence, Text)
    if not node.opaque and all(isinstance(known[name], telling) for name in names):
        return known, []
    rows = np.arange(min(len(node), _SAMPLED_ROWS))
    table = node.fetch_decoded(Request(rows, scan_keys(rows), None if node.opaque else names))
    if node.opaque and not len(table.slots):
        table.raise_first_error()
        return {**known, **dict.fromkeys(names, Text())}, []
    check_fields(names, table.features)
    return table.features if node.opaque else known, table.rows()


def _holds_chats(name: str, feature: Feature, values: Sequence[Any]) -> bool:
    lists = sum(isinstance(value, list | tuple | dict) for value in values)
    texts = sum(isinstance(value, str | bytes) for value in values)
    item = feature.feature if isinstance(feature, nested.Sequence) else None
    if (values and not lists + texts) or isinstance(item, Value | Text):
        raise OptionError(f"{name!r} is {feature!r}, which is neither text nor a list of messages.")
    return item is not None or lists > texts


def _tools(
    tools: str | Sequence[Mapping[str, Any]] | None, known: Mapping[str, Feature]
) -> str | list[dict[str, Any]] | None:
    if tools is None:
        return "tools" if "tools" in known else None
    if isinstance(tools, str):
        check_fields([tools], known)
        return tools
    try:
        return to_tools(plain(tools))
    except DataError:
        raise OptionError("tools must be the name of a field, or a list of JSON schemas.") from None


@dataclass(frozen=True, eq=False)
class Tokenize(View):
    """Replaces some of the child's fields with their tokens."""

    tokenizer: Tokenizer
    columns: tuple[str, ...]
    prompt: str | None
    chats: Chats | None  # None for plain text.
    outputs: Mapping[str, Feature]  # Each column's ids, followed by its labels if it has any.

    @property
    def column(self) -> str:
        """The first of the columns."""
        return self.columns[0]

    @cached_property
    def inputs(self) -> list[str]:
        """The child's fields that this node reads and removes."""
        others = self.prompt, self.chats and self.chats.tools
        return [*self.columns, *(name for name in others if isinstance(name, str))]

    def _replace_inputs(self, names: Iterable[str]) -> list[str]:
        """Returns the names with the outputs in place of the inputs."""
        parts = (self.outputs if name in self.inputs else [name] for name in [*names, self.column])
        return list(dict.fromkeys(name for part in parts for name in part))

    @cached_property
    def features(self) -> Mapping[str, Feature]:
        known = {**self.child.features, **self.outputs}
        return {name: known[name] for name in self._replace_inputs(self.child.features)}

    def cache_key(self) -> Any:
        tools = self.chats and self.chats.tools
        return [self.tokenizer.digest, list(self.columns), self.prompt, json.dumps(tools)]

    def identity(self) -> Any:
        return ["tokenize", *self.cache_key(), self.child.identity()]

    def config(self) -> dict[str, Any]:
        return with_view(
            self.child.config(),
            "tokenize",
            tokenizer=self.tokenizer.name,
            hash=self.tokenizer.digest,
            columns=self.columns,
            prompt=self.prompt,
            features=self.outputs,
        )

    def _check_not_replaced(self, fields: Iterable[str]) -> None:
        check_fields([name for name in fields if name in self.inputs], self.features)

    def forward(self, request: Request) -> Request:
        if request.fields is None:
            return request
        self._check_not_replaced(request.fields)
        parts = (self.inputs if name in self.outputs else [name] for name in request.fields)
        return replace(request, fields=list(dict.fromkeys(name for part in parts for name in part)))

    def with_overrides(self, overrides: Mapping[str, Any]) -> Node:
        self._check_not_replaced(overrides)
        own = {name: new for name, new in overrides.items() if name in self.outputs}
        others = {name: new for name, new in overrides.items() if name not in own}
        child = self.child.with_overrides(others) if others else self.child
        return replace(self, child=child, outputs=nested.override_fields(self.outputs, own))

    def fetch(self, request: Request) -> Table:
        table = super().fetch(request)
        if request.fields is not None and self.outputs.keys().isdisjoint(request.fields):
            return table
        errors: dict[int, Exception] = {}

        def reject(index: int, field: str, reason: str) -> None:
            if index not in errors:
                record = self.describe(int(request.rows[table.slots[index]]), request.shuffle)
                errors[index] = bad_sample(record, field, reason)

        with request.runtime.timed("decode"):
            values = {name: self._values(request, table, name, errors) for name in self.inputs}
            if self.chats is None and self.prompt is None:
                tokens = [self._encode(values, name, request.runtime, reject) for name in values]
            else:
                tokens = self._encode_with_labels(values, request.runtime, reject)
        names = self._replace_inputs(table.columns) if request.fields is None else request.fields
        table.columns |= dict(zip(self.outputs, tokens, strict=True))
        table.features = {**table.features, **self.outputs}
        table.encoded = table.encoded | set(self.outputs)
        table.keep(names)
        table.drop(errors)
        return table

    def _values(
        self, request: Request, table: Table, name: str, errors: dict[int, Exception]
    ) -> list[Any]:
        """Decodes one input, and leaves the table's other fields encoded."""
        if not len(table.slots):
            return []
        check_fields([name], table.columns)
        feature, column = table.features[name], table.columns[name]
        # Decoding what a function returned would turn a tool's [1, 2.5] into an array of floats.
        if name in table.encoded and not (self.chats and isinstance(feature, Mapped)):
            column = decode(feature, column, self.child._context(request, table, name, errors))
        values = to_rows(feature, column)
        return values if self.chats is None else [plain(value, feature) for value in values]

    def _encode(
        self,
        values: Mapping[str, list[Any]],
        name: str,
        runtime: Runtime,
        reject: Callable[[int, str, str], None],
    ) -> Ragged:
        texts = values[name]
        if set(map(type, texts)) - {str}:
            texts = [""] * len(texts)
            for index, value in enumerate(values[name]):
                try:
                    texts[index] = checked_text(value, name)
                except BadField as error:
                    reject(index, *error.args)
        ids, reasons = self.tokenizer.encoder.encode(texts, runtime)
        for index, reason in reasons.items():
            reject(index, name, reason)
        return self.tokenizer.encoder.add_special(ids)

    def _encode_with_labels(
        self,
        values: Mapping[str, list[Any]],
        runtime: Runtime,
        reject: Callable[[int, str, str], None],
    ) -> list[Ragged]:
        rows = []
        for index, row_values in enumerate(zip(*values.values(), strict=True)):
            row = dict(zip(values, row_values, strict=True))
            try:
                if self.chats is None:
                    rows.append(completions(row, self.columns, self.prompt or ""))
                else:
                    rows.append(self.chats.documents(row, self.columns, self.prompt))
            except BadField as error:
                reject(index, *error.args)
                rows.append([Document("")] * len(self.columns))
        encoder, outputs = self.tokenizer.encoder, []
        for number, name in enumerate(self.columns):
            documents = [row[number] for row in rows]
            ids, reasons = encoder.encode([text for text, _ in documents], runtime)
            labels = Ragged(ids.values.copy(), ids.offsets)
            for index, (text, spans) in enumerate(documents):
                if index in reasons:
                    reject(index, name, reasons[index])
                    continue
                row_labels = labels.values[ids.offsets[index] : ids.offsets[index + 1]]
                row_labels[~encoder.overlaps(text, row_labels, spans)] = _IGNORED
            if self.chats is None:  # A chat template writes its own special tokens.
                ids, labels = encoder.add_special(ids), encoder.add_special(labels, _IGNORED)
            outputs += [ids, labels]
        return outputs
