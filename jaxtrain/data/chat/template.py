"""Runs a Jinja chat template as transformers does, and records each message's span."""

import json
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.visitor import NodeTransformer

from jaxtrain.data.chat.escaping import restored
from jaxtrain.data.chat.sandbox import Sandbox, TemplateLimitError
from jaxtrain.data.example_types import Conversation

Span = tuple[int, int]

HIDDEN = "\ufdd2\ufdd3"
"""Goes inside a tag that a template is not to see, and is taken out of what the template writes."""

# The real date would give other tokens each day. This is the one that Llama 3 falls back on.
_TODAY = datetime(2024, 7, 26)


class TemplateError(Exception):
    """An error of a chat template. Its message follows the words "the chat template"."""


class Rendering(NamedTuple):
    text: str
    turns: list[Span]
    """What the template's loop wrote for each assistant's message, with its header."""
    marked: list[Span]
    """What `{% generation %}` tags enclose."""


class Template:
    """A compiled chat template. Templates are untrusted, so it runs in a sandbox."""

    def __init__(
        self, source: str, variables: Mapping[str, object], kind: type[Sandbox] = Sandbox
    ) -> None:
        self.source, self.variables = source, variables
        self.sandbox = sandbox = kind(
            {"tojson": _to_json},
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_GenerationTag, loopcontrols],
        )
        sandbox.globals |= {"raise_exception": _raise, "strftime_now": _TODAY.strftime}
        try:
            tree = _ReportVisits().visit(sandbox.instrument(source))
            self._template = sandbox.from_string(tree.set_environment(sandbox))
        except (jinja2.TemplateSyntaxError, SyntaxError, RecursionError) as error:
            line = getattr(error, "lineno", 1)
            raise TemplateError(f"is not Jinja, at its line {line}: {error}") from None

    @cached_property
    def names(self) -> set[str]:
        """The variables that it reads from outside, but for those of the conversation."""
        found = meta.find_undeclared_variables(self.sandbox.parse(self.source))
        return found - {"messages", "tools", "add_generation_prompt", "jaxtrain_mark"}

    def try_render(self, conversation: Conversation, add_generation_prompt: bool = False) -> str:
        """The text, or none if the template refuses the conversation."""
        try:
            return self.render(conversation, add_generation_prompt).text
        except TemplateError:
            return ""

    def render(self, conversation: Conversation, add_generation_prompt: bool = False) -> Rendering:
        chunks, length = [], 0
        visits: list[tuple[int, bool]] = []
        marks: list[tuple[int, str]] = []

        def visit(item: object = None) -> None:
            visits.append((length, isinstance(item, dict) and item.get("role") == "assistant"))

        def mark(caller: Callable[[], str]) -> str:
            marks.append((length, _final(caller())))
            return marks[-1][1]

        messages, tools, arguments, _ = conversation
        variables = {"documents": None, **self.variables, **(arguments or {}), "tools": tools}
        self.sandbox.reset_limits(messages, variables)
        self.sandbox.trusted = visit
        try:
            for chunk in self._template.generate(
                variables,
                messages=messages,
                add_generation_prompt=add_generation_prompt,
                jaxtrain_visit=visit,
                jaxtrain_mark=mark,
            ):
                chunks.append(_final(chunk))
                length += len(chunks[-1])
                self.sandbox.check_size(length)
        except TemplateLimitError:
            raise
        except Exception as error:  # A template can raise whatever Python can.
            raise TemplateError(f"fails: {error!s:.300}") from None

        text = "".join(chunks)
        turns = [(a, b) for (a, is_own), (b, _) in pairwise(visits) if is_own and text[a:b].strip()]
        # Inside a macro Jinja holds its output back, so the place of a tag there is not known.
        are_placed = all(text.startswith(body, start) for start, body in marks)
        return Rendering(text, turns, [(a, a + len(body)) for a, body in marks if are_placed])


class _ReportVisits(NodeTransformer):
    """Makes each outermost loop report its items, and its end. The text stays the same."""

    def visit_For(self, loop: nodes.For) -> list[nodes.Node]:
        if not isinstance(loop.target, nodes.Name):
            return [loop]
        item = _indexed(loop, loop.target.name) or nodes.Name(loop.target.name, "load")
        loop.body.insert(0, nodes.ExprStmt(_call("jaxtrain_visit", item)).set_lineno(loop.lineno))
        return [loop, nodes.ExprStmt(_call("jaxtrain_visit")).set_lineno(loop.lineno)]

    def visit_Macro(self, macro: nodes.Macro) -> nodes.Macro:
        return macro


def _indexed(loop: nodes.For, index: str) -> nodes.Expr | None:
    """For a loop over a `range`, the first `name[index]` in it, such as `messages[i]`."""
    if not (isinstance(loop.iter, nodes.Call) and getattr(loop.iter.node, "name", "") == "range"):
        return None
    for item in loop.find_all(nodes.Getitem):
        if isinstance(item.node, nodes.Name) and getattr(item.arg, "name", None) == index:
            name = nodes.Name(item.node.name, "load")
            is_defined = nodes.Test(name, "defined", [], [], None, None)
            return nodes.CondExpr(is_defined, nodes.Getitem(name, item.arg, "load"), None)
    return None


class _GenerationTag(Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(_call("jaxtrain_mark"), [], [], body).set_lineno(line)


def _call(name: str, *arguments: nodes.Expr) -> nodes.Call:
    return nodes.Call(nodes.Name(name, "load"), list(arguments), [], None, None)


def _final(chunk: str) -> str:
    return restored(chunk).replace(HIDDEN, "")


def _to_json(value: object, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """The `tojson` filter of transformers. Jinja's own sorts keys and escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise(message: str) -> None:
    raise jinja2.TemplateError(message)
