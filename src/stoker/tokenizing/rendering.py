"""Renders a chat template as transformers does, and records what each part of the text is for.

Two kinds of parts are recorded: `{% generation %}` blocks, and each pass of a loop whose item is a
message. Neither depends on the text, so a message that imitates the template cannot mislead them.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from itertools import accumulate, count
from typing import Any, NamedTuple, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes, pass_context
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from stoker.errors import OptionError
from stoker.tokenizing.messages import Message

Span = tuple[int, int]

# Templates see this as today's date, so that ids never depend on the day. Llama 3 has the same.
TEMPLATE_DATE = datetime(2024, 7, 26)
_RECORDER = "_stoker_recorder"


class Rendered(NamedTuple):
    text: str
    marked: list[Span] | None  # The `{% generation %}` blocks, or None if they cannot be placed.
    passes: list[tuple[str, Span]]  # The role and the text of each message that a loop wrote.


class _Recorder:
    """Collects a template's output. It counts positions in chunks of that output."""

    def __init__(self) -> None:
        self._open: dict[int, tuple[str, int]] = {}
        self.chunks: list[str] = []
        self.blocks: list[tuple[int, str]] = []
        self.passes: list[tuple[str, int, int]] = []

    def next_pass(self, loop: int, item: Any) -> None:
        """Ends a loop's current pass, and starts another if `item` is a message."""
        if loop in self._open:
            self.passes.append((*self._open.pop(loop), len(self.chunks)))
        if isinstance(item, dict) and "role" in item:
            self._open[loop] = item["role"], len(self.chunks)

    def result(self) -> Rendered:
        text = "".join(self.chunks)
        offsets = [0, *accumulate(map(len, self.chunks))]
        passes = [
            (role, (offsets[first], offsets[last]))
            for role, first, last in self.passes
            if offsets[first] < offsets[last]
        ]
        # A macro holds its output back, so a block inside one is not where it was recorded.
        is_placed = all(self.chunks[chunk : chunk + 1] == [block] for chunk, block in self.blocks)
        marked = [(offsets[chunk], offsets[chunk] + len(block)) for chunk, block in self.blocks]
        return Rendered(text, marked if is_placed else None, passes)


class _Generation(Extension):
    """The tag `{% generation %}`, which marks the text that the model learns."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        call = self.call_method("_record", [nodes.Name(_RECORDER, "load")])
        return nodes.CallBlock(call, [], [], body).set_lineno(line)

    def _record(self, recorder: _Recorder, caller: Callable[[], str]) -> str:
        block = caller()
        recorder.blocks.append((len(recorder.chunks), block))
        return block


@pass_context
def _next_pass(context: Context, item: Any, loop: int) -> None:
    context[_RECORDER].next_pass(loop, item)


def _record_loops(body: list[nodes.Node], numbers: count[int]) -> list[nodes.Node]:
    """Returns statements in which every loop that writes straight to the output is recorded."""

    def call(item: nodes.Expr, loop: int) -> nodes.Node:
        return nodes.ExprStmt(nodes.Filter(item, _RECORDER, [nodes.Const(loop)], [], None, None))

    result = []
    for node in body:
        result.append(node)
        if isinstance(node, nodes.If):
            for branch in [node, *node.elif_]:
                branch.body = _record_loops(branch.body, numbers)
            node.else_ = _record_loops(node.else_, numbers)
        elif isinstance(node, nodes.For) and isinstance(node.target, nodes.Name):
            loop, item = next(numbers), nodes.Name(node.target.name, "load")
            node.body = [call(item, loop), *_record_loops(node.body, numbers)]
            result.append(call(nodes.Const(None), loop))
    return result


class _Namespace(Namespace):
    """Hides attributes such as `__html__`, which Python would call outside the sandbox."""

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("__") and name != "__class__":
            raise AttributeError(name)
        return super().__getattribute__(name)


class _Dict:
    """Replaces Jinja's `dict`, so that a template does not hold the class itself."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *items: Any, **named: Any) -> dict[Any, Any]:
        return dict(*items, **named)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Replaces Jinja's `tojson`, which sorts keys and escapes HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@lru_cache(32)
def compile_template(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    environment.filters |= {"tojson": _to_json, _RECORDER: _next_pass}
    environment.globals.update(raise_exception=_raise_exception, namespace=_Namespace, dict=_Dict())
    environment.globals["strftime_now"] = lambda pattern: TEMPLATE_DATE.strftime(pattern)
    del environment.filters["random"], environment.globals["lipsum"]  # Their results vary.
    try:
        tree = environment.parse(source)
        tree.body = _record_loops(tree.body, count())
        return environment.from_string(tree.set_lineno(1).set_environment(environment))  # type: ignore[arg-type]
    except TemplateSyntaxError as error:
        raise OptionError(
            f"The chat template is invalid in line {error.lineno}: {error.message}"
        ) from None


def render(source: str, messages: Sequence[Message], variables: Mapping[str, Any]) -> Rendered:
    """Renders a chat in Jinja's sandbox."""
    recorder = _Recorder()
    context = {**variables, "messages": messages, _RECORDER: recorder}
    for chunk in compile_template(source).generate(context):
        recorder.chunks.append(chunk)
    return recorder.result()
