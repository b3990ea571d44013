"""Turns one row into the texts to encode, with the spans that are labelled."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from stoker.errors import DataError
from stoker.tokenizing.messages import Message, kind_of, parse_json, to_messages, to_tools

if TYPE_CHECKING:
    from stoker.tokenizing.chat import ChatTemplate


class Document(NamedTuple):
    text: str
    spans: Sequence[tuple[int, int]] = ()  # The ranges of characters that the model learns.


class BadField(Exception):
    """A row cannot be tokenized. The arguments are the field and the reason."""


def checked_text(value: Any, field: str) -> str:
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise BadField(field, "not UTF-8 text") from None
    if not isinstance(value, str):
        raise BadField(field, f"it is {kind_of(value)}, not text")
    return value


def completions(row: Mapping[str, Any], columns: Sequence[str], prompt: str) -> list[Document]:
    """Returns the prompt followed by each column's text, of which only the latter is learnt."""
    start = checked_text(row[prompt], prompt)
    texts = [start + checked_text(row[column], column) for column in columns]
    return [Document(text, [(len(start), len(text))]) for text in texts]


@dataclass(frozen=True, eq=False)
class Chats:
    """Applies a chat template to the fields of a row."""

    templates: Sequence[ChatTemplate]  # For chats without tools, and for chats with them.
    tools: str | list[dict[str, Any]] | None  # A field, or the tools of every chat.
    json_fields: Sequence[str]  # The fields whose chats are saved as JSON text.

    def documents(
        self, row: Mapping[str, Any], columns: Sequence[str], prompt: str | None
    ) -> list[Document]:
        """Returns a document for each column. The row must hold plain values."""
        field = self.tools if isinstance(self.tools, str) else ""
        try:
            tools = to_tools(row[field]) if field else self.tools
            template = self.templates[tools is not None]
            chats = []
            for field in columns:
                role = "assistant" if prompt else None
                chats.append(self._messages(row, field, role, template))
            if prompt is not None:
                field = prompt
                start = self._messages(row, prompt, "user", template)
                joined = [_after_prompt(start, chat) for chat in chats]
            else:
                joined = [(chat, _shared_messages(chats)) for chat in chats]
            documents = []
            for field, (chat, first) in zip(columns, joined, strict=True):  # noqa: B007
                documents.append(Document(*template.apply(chat, tools, first)))
        except DataError as error:
            raise BadField(field, error.args[0]) from None
        return documents

    def _messages(
        self, row: Mapping[str, Any], field: str, role_of_text: str | None, template: ChatTemplate
    ) -> list[Message]:
        value = parse_json(row[field], "the messages") if field in self.json_fields else row[field]
        if role_of_text and isinstance(value, str):
            value = [{"role": role_of_text, "content": value}]
        elif role_of_text and isinstance(value, dict):
            value = [value]
        return to_messages(value, template.words)


def _after_prompt(prompt: list[Message], chat: list[Message]) -> tuple[list[Message], int]:
    """Returns the whole chat, and the index of its first message after the prompt.

    Many preference datasets repeat the prompt in both chats, which then start with a user or a
    system message. It is not added a second time.
    """
    if chat[: len(prompt)] == prompt:
        return chat, len(prompt)
    if chat[0]["role"] not in ("assistant", "tool") and prompt[-1] in chat:
        return chat, chat.index(prompt[-1]) + 1
    return prompt + chat, len(prompt)


def _shared_messages(chats: Sequence[list[Message]]) -> int:
    """Counts the messages with which several chats all start, apart from each one's last."""
    if len(chats) == 1:
        return 0
    limit = min(map(len, chats)) - 1
    differing = (n for n in range(limit) if any(chat[n] != chats[0][n] for chat in chats))
    return next(differing, limit)
