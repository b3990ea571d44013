"""Converts a message's content and tool calls to the forms that a chat template reads.

Content is stored as text or as a list of parts, and a call's arguments as a dict or as JSON text.
Given the form that it does not expect, a template often writes nothing, or quotes the value.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

from stoker.errors import DataError
from stoker.tokenizing.messages import Message, parse_json

# No template writes this character of its own accord, and Python's `repr` escapes it.
MARKER = "\ue000marker"
_ROLES = ("system", "user", "assistant")
_EMPTY_CONTENTS: list[Message] = [{}, {"content": ""}, {"content": None}]


class Forms(NamedTuple):
    """Says which forms a template writes out correctly."""

    text_roles: set[str]  # The roles whose content may be text.
    parts_roles: set[str]  # The roles whose content may be a list of parts.
    text_arguments: bool
    dict_arguments: bool
    has_calls: bool
    # The ways to spell a call's lack of content with which the template writes the call.
    empty_contents: list[Message]

    @classmethod
    def of(cls, source: str, render: Callable[[list[Message]], str]) -> Forms:
        """Tries each form on a sample chat."""

        def writes(expected: str, message: Message) -> bool:
            # Templates differ in what they accept around the message.
            for content, roles in product(["?", _as_parts("?")], [_ROLES[1:], _ROLES]):
                chat = {role: {"role": role, "content": content} for role in roles}
                if message["role"] in chat:
                    with suppress(DataError):
                        return expected in render([*(chat | {message["role"]: message}).values()])
            return False

        def roles_with(content: Any) -> set[str]:
            return {role for role in _ROLES if writes(MARKER, {"role": role, "content": content})}

        def writes_call(expected: str, arguments: Any, empty: Message) -> bool:
            function = {"name": "f", "arguments": arguments}
            call = {"id": "call00001", "type": "function", "function": function}
            return writes(expected, {"role": "assistant", **empty, "tool_calls": [call]})

        text = json.dumps({"x": MARKER}, ensure_ascii=False)
        as_text = [empty for empty in _EMPTY_CONTENTS if writes_call(text, text, empty)]
        as_dict = [empty for empty in _EMPTY_CONTENTS if writes_call(MARKER, {"x": MARKER}, empty)]
        return cls(
            text_roles=roles_with(MARKER),
            parts_roles=roles_with(_as_parts(MARKER)),
            text_arguments=bool(as_text),
            dict_arguments=bool(as_dict),
            has_calls=bool(as_text or as_dict) or "tool_calls" in source,
            empty_contents=as_dict or as_text,
        )

    def convert(self, message: Message, index: int) -> Message:
        """Returns the message in forms that the template reads. `index` names it in an error."""
        message = dict(message)
        if "content" in message:
            message["content"] = self._content(message, index)
        if calls := message.get("tool_calls"):
            if not self.has_calls:
                raise DataError(
                    f"message {index} has tool calls, which the chat template leaves out. Pass a "
                    "template that writes them, or filter out such chats"
                )
            message = self._with_empty_content(message)
            calls = parse_json(calls, f"the tool calls of message {index}")
            if isinstance(calls, list):
                message["tool_calls"] = [self._call(call, index) for call in calls]
        return message

    def _with_empty_content(self, message: Message) -> Message:
        stored = {"content": message["content"]} if "content" in message else {}
        if message.get("content") or not self.empty_contents or stored in self.empty_contents:
            return message
        others = {key: value for key, value in message.items() if key != "content"}
        return others | self.empty_contents[0]

    def _content(self, message: Message, index: int) -> Any:
        content, role = message["content"], message["role"] if message["role"] in _ROLES else "user"
        if isinstance(content, str) and role in self.parts_roles - self.text_roles:
            return _as_parts(content)
        if isinstance(content, list) and role in self.text_roles - self.parts_roles:
            if all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
                return "".join(part["text"] for part in content)
            if message["role"] != "tool":  # A tool's result may be any JSON value.
                raise DataError(
                    f"message {index} has parts other than text, and the chat template reads only "
                    "text. Pass a template that writes them, or filter out such chats"
                )
        return content

    def _call(self, call: Any, index: int) -> Any:
        if not isinstance(call, dict):
            return call
        if "function" in call:
            return {**call, "function": self._call(call["function"], index)}
        arguments = call.get("arguments")
        if isinstance(arguments, str) and self.dict_arguments and not self.text_arguments:
            what = f"the tool arguments of message {index}"
            return {**call, "arguments": parse_json(arguments or "{}", what)}
        if isinstance(arguments, dict) and self.text_arguments and not self.dict_arguments:
            return {**call, "arguments": json.dumps(arguments, ensure_ascii=False)}
        return call


def _as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]
