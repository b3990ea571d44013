"""Turns a chat into text, and finds the assistant's turns in that text."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

from stoker.errors import DataError, OptionError, require
from stoker.features.bad_rows import is_sample_error
from stoker.storage.files import digest
from stoker.tokenizing.forms import MARKER, Forms
from stoker.tokenizing.messages import Message, plain
from stoker.tokenizing.pretrained import read_text
from stoker.tokenizing.tokenizer import Tokenizer

require("jinja2", "tokenize")

from stoker.tokenizing.rendering import Rendered, Span, compile_template, render  # noqa: E402

_GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_USE_MARKS = "Pass a template that puts them between {% generation %} and {% endgeneration %}"


class _Frame(NamedTuple):
    """What a template writes around an assistant's message."""

    headers: list[str]  # What may precede the part that the model writes, longest first.
    trailers: list[str]  # What may follow the end-of-turn token, longest first.
    has_end_token: bool


@dataclass(frozen=True, eq=False)
class ChatTemplate:
    """One Jinja template, with its variables."""

    source: str
    variables: Mapping[str, Any]
    special_tokens: tuple[str, ...]

    @cached_property
    def words(self) -> frozenset[str]:
        """The words that the template has in quotes."""
        return frozenset(re.findall(r"""(?<=['"])\w+(?=['"])""", self.source))

    @cached_property
    def digest(self) -> str:
        used = {name: value for name, value in self.variables.items() if name in self.source}
        return digest(self.source.encode(), json.dumps(used, sort_keys=True).encode())

    def apply(self, messages: list[Message], tools: Any, first: int) -> tuple[str, list[Span]]:
        """Returns a chat's text, and the spans of the assistant's turns that are learnt.

        Those are the turns from message `first` on, apart from any with a "weight" of 0.
        """
        messages = [self._forms.convert(message, index) for index, message in enumerate(messages)]
        rendered = self._render(messages, tools)
        answers = {n: each for n, each in enumerate(messages) if each["role"] == "assistant"}
        is_learnt = [n >= first and answer.get("weight") != 0 for n, answer in answers.items()]
        text, spans = rendered.text, rendered.marked
        if spans is None or not self._has_marks:
            turns = zip(self._turns(rendered, messages, tools), answers.values(), strict=True)
            spans = [self._learnt_part(text, turn, answer) for turn, answer in turns]
        if all(is_learnt):
            return text, spans
        if len(spans) == len(answers):
            return text, list(compress(spans, is_learnt))
        learnt = list(compress(self._turns(rendered, messages, tools), is_learnt))
        return text, [s for s in spans if any(start <= s[0] < stop for start, stop in learnt)]

    @cached_property
    def _forms(self) -> Forms:
        return Forms.of(self.source, lambda chat: self._render(chat, None).text)

    @cached_property
    def _has_marks(self) -> bool:
        return bool(_GENERATION_TAG.search(re.sub(r"(?s)\{#.*?#\}", "", self.source)))

    def _render(self, messages: list[Message], tools: Any, prompt: bool = False) -> Rendered:
        variables = {"documents": None, **self.variables}
        variables |= {"tools": tools, "add_generation_prompt": prompt}
        try:
            return render(self.source, messages, variables)
        except Exception as error:
            if not is_sample_error(error):
                raise
            raise DataError(f"the chat template failed: {error}") from None

    def _turns(self, rendered: Rendered, messages: list[Message], tools: Any) -> list[Span]:
        """Returns the span of each of the assistant's messages, with its header and its end."""
        roles = [message["role"] for message in messages]
        if _outline(role for role, _ in rendered.passes) == _outline(roles):
            return [span for role, span in rendered.passes if role == "assistant"]

        # No loop writes one message at a time, so the turns are found from shorter chats.
        def end_of(count: int) -> int:
            if count in (0, len(messages)):
                return len(rendered.text) if count else 0
            shorter = self._render(messages[:count], tools).text
            for text in (shorter, shorter.removesuffix(self.variables.get("eos_token", ""))):
                if rendered.text.startswith(text):
                    return len(text)
            raise DataError(
                f"the chat template rewrites the messages before message {count}, so the "
                f"assistant's turns cannot be found. {_USE_MARKS}"
            )

        return [(end_of(n), end_of(n + 1)) for n, role in enumerate(roles) if role == "assistant"]

    def _learnt_part(self, text: str, turn: Span, message: Message) -> Span:
        """Narrows an assistant's turn to the part that the model writes when it generates."""
        start, stop = turn
        whole, content = text[start:stop], str(message.get("content", ""))
        for header in self._frame.headers:
            # A default system prompt may precede the header, and the content may imitate it.
            if whole.startswith(header) or whole.count(header) > content.count(header):
                start += whole.index(header) + len(header)
                break
        if self._frame.has_end_token:
            return start, stop - len(next(filter(whole.endswith, self._frame.trailers), ""))
        # The model ends its turn with the next special token, such as the next role's.
        following = self._next_special.match(text, stop)
        return start, following.end() if following else stop

    @cached_property
    def _next_special(self) -> re.Pattern[str]:
        tokens = sorted(self.special_tokens, key=len, reverse=True)
        return re.compile(rf"\s*(?:{'|'.join(map(re.escape, tokens)) or '(?!)'})")

    @cached_property
    def _frame(self) -> _Frame:
        """Finds the frame from sample chats. Templates differ in which chats they accept."""
        for has_system in (False, True):
            with suppress(DataError):
                return self._frame_of(has_system)
        raise OptionError(f"The assistant's turns cannot be found in this template. {_USE_MARKS}.")

    def _frame_of(self, has_system: bool) -> _Frame:
        def message(role: str, text: str) -> Message:
            return self._forms.convert({"role": role, "content": text}, 0)

        question = [message("system", "Rules.")] * has_system + [message("user", "Question?")]
        prompt = self._render(question, None, prompt=True).text
        has_prompt = prompt != self._render(question, None).text
        headers, trailers, has_end_token = set(), set(), False
        # A template may write the last turn differently from the earlier ones.
        for later in ([], [message("user", "More?"), message("assistant", "No.")]):
            chat = [*question, message("assistant", MARKER), *later]
            rendered = self._render(chat, None)
            start, stop = self._turns(rendered, chat, None)[0]
            before, found, after = rendered.text[start:stop].partition(MARKER)
            if not found:
                raise DataError("the template does not write the content")
            # The header is the generation prompt, or without one, all that precedes the content.
            shared = len(os.path.commonprefix([prompt, rendered.text])) - start  # noqa: RUF071
            headers.add(before[:shared] if has_prompt and shared > 0 else before.rstrip(" "))
            end_token = self.variables.get("eos_token")
            if end_token and end_token in after:
                trailers.add(after.rpartition(end_token)[2])
            else:
                trailers.add(after[len(after.rstrip()) :])
            has_end_token |= bool(after.strip())
        return _Frame(_longest_first(headers), _longest_first(trailers), has_end_token)


def _outline(roles: Iterable[str]) -> str:
    """Writes "a" for each of the assistant's turns, and "u" for each run of user and tool turns."""
    letters = {"assistant": "a", "system": "", "developer": ""}
    return re.sub("u+", "u", "".join(letters.get(role, "u") for role in roles))


def _longest_first(texts: set[str]) -> list[str]:
    return sorted(texts, key=lambda text: (-len(text), text))


def chat_templates(
    tokenizer: Tokenizer,
    template: str | os.PathLike[str] | None,
    variables: Mapping[str, Any],
) -> Sequence[ChatTemplate]:
    """Returns the templates for chats without tools and for chats with them."""
    known = tokenizer.templates
    if template is None:
        if "default" not in known:
            names = f", or one of the names {', '.join(known)}" if known else ""
            raise OptionError(
                f"The tokenizer {tokenizer.name} has no default chat template. Pass template= with "
                f"a Jinja template{names}, or use the name or the folder of a chat model."
            )
        sources = [known["default"], known.get("tool_use", known["default"])]
    elif isinstance(template, str) and (template in known or re.search(r"\{[{%]", template)):
        sources = [known.get(template, template)] * 2
    else:
        sources = [read_text(Path(template))] * 2
    for source in sources:
        compile_template(source)
    variables = {**tokenizer.named_tokens, **plain(variables)}
    special_tokens = tuple(tokenizer.encoder.special_ids)
    return [ChatTemplate(source, variables, special_tokens) for source in sources]
