"""Converts the ways in which people store chats to the messages that chat templates read."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

import numpy as np

from stoker.errors import DataError
from stoker.features.base import Apply, Feature
from stoker.features.text import Json

Message: TypeAlias = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool")
_OTHER_NAMES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_TOOL_NAMES = ("observation", "function_response", "function", "ipython")
# Templates read a message's reasoning under different names, which transformers fills in.
_REASONING = ("reasoning_content", "thinking", "reasoning")
_CALL_KEYS = ("tool_calls", "function_call")
# The start of a list of messages, as JSON or as Python prints it.
_CHAT_TEXT = re.compile(
    r"""\s*\[\s*\{(?=.*?["'](role|from)["']\s*:)(?=.*?["'](content|value)["']\s*:)""", re.S
)


class Verbatim(dict[str, Any]):
    """A JSON object whose nulls were written, and do not stand for absent keys."""


def plain(value: Any, feature: Feature | None = None) -> Any:
    """Returns a copy that consists of JSON types only, so a template can call no other method.

    Args:
        value: Any value.
        feature: The feature that decoded it. A table's dicts have None for each absent key, so
            such keys are removed, except from the parts that were stored as JSON.
    """
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(feature, Json | Apply) or isinstance(value, Verbatim):
        feature = None
    if isinstance(value, Mapping):
        return {
            str(key): plain(item, feature and feature.child(key))
            for key, item in value.items()
            if item is not None or feature is None
        }
    if isinstance(value, list | tuple):
        return [plain(item, getattr(feature, "feature", feature)) for item in value]
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.ndim < 3):
        return plain(value.tolist())
    # Templates only test whether a picture or a recording is present.
    return str.__str__(value) if isinstance(value, str) else f"<{type(value).__name__}>"


def is_chat_text(value: Any) -> bool:
    """Whether a value is a list of messages that was saved as text."""
    return isinstance(value, str) and _CHAT_TEXT.match(value) is not None


def parse_json(value: Any, what: str) -> Any:
    """Parses a value if it is text. `what` names it in the error."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise DataError(
            f"{what} are text, but not valid JSON ({error}). Save them with json.dumps"
        ) from None


def to_messages(chat: Any, template_words: Collection[str]) -> list[Message]:
    """Checks a chat of plain values, and spells it with "role" and "content".

    Args:
        chat: The stored value.
        template_words: The quoted words of the template, which may name roles of its own.
    """
    if not isinstance(chat, list):
        raise DataError(f"it is {kind_of(chat)}, not a list of messages")
    if not chat:
        raise DataError("the chat has no messages")
    return [_to_message(item, index, template_words) for index, item in enumerate(chat)]


def _to_message(item: Any, index: int, template_words: Collection[str]) -> Message:
    if not isinstance(item, dict):
        raise DataError(f"message {index} is {kind_of(item)}, not a dict with a role and content")
    message = {key: value for key, value in item.items() if value is not None}
    if "role" not in message and "from" in message:
        message["role"] = message.pop("from")
        if "value" in message and "content" not in message:
            message["content"] = message.pop("value")
    if not isinstance(stored := message.get("role"), str):
        raise DataError(f'message {index} has no "role". Its keys are {", ".join(message)}')
    role = _OTHER_NAMES.get(stored.lower(), stored.lower())
    if role not in _ROLES:
        if stored in template_words:
            role = stored
        elif role in _TOOL_NAMES:
            role = "tool"
        else:
            raise DataError(
                f"message {index} has the unknown role {stored!r}. Use {', '.join(_ROLES)}, or a "
                "role that the template names"
            )
    message["role"] = role
    reasoning = next((message[key] for key in _REASONING if key in message), None)
    if reasoning is not None:
        message = {"thinking": reasoning, **message, "reasoning_content": reasoning}
    if message.keys().isdisjoint(["content", "thinking", *_CALL_KEYS]):
        raise DataError(f'message {index} has no "content". Its keys are {", ".join(message)}')
    return message


def to_tools(tools: Any) -> list[dict[str, Any]] | None:
    """Checks a row's list of tools, which may be stored as JSON text."""
    if not tools or not (tools := parse_json(tools, "the tools")):
        return None
    schemas = [parse_json(tool, "the tools") for tool in tools] if isinstance(tools, list) else []
    if not schemas or not all(isinstance(schema, dict) for schema in schemas):
        raise DataError("the tools must be a list of JSON schemas")
    return schemas


def kind_of(value: Any) -> str:
    """Describes a value's type for a message."""
    return "null" if value is None else f"of type {type(value).__name__}"
