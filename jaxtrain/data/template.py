"""Runs a chat template as transformers does, and records which message wrote which text."""

import json
from collections.abc import Callable, Mapping
from datetime import datetime
from itertools import pairwise
from typing import Any, NamedTuple

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from jaxtrain.data.examples import Conversation

Span = tuple[int, int]

# The real date would give other tokens each day. This is the one that Llama 3 falls back on.
_TODAY = datetime(2024, 7, 26)


class TemplateError(Exception):
    """Its message goes on from "the chat template"."""


class Rendering(NamedTuple):
    text: str
    turns: list[Span]
    """What the template's loop wrote for each assistant's message, with its header."""
    marked: list[Span]
    """What `{% generation %}` tags enclose."""


class Template:
    """Templates come from strangers, so this runs in Jinja's sandbox."""

    def __init__(self, source: str, variables: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _raise, "strftime_now": _TODAY.strftime}
        try:
            tree = _ReportVisits().visit(environment.parse(source))
            self._template = environment.from_string(tree.set_environment(environment))
        except (jinja2.TemplateSyntaxError, SyntaxError, RecursionError) as error:
            line = getattr(error, "lineno", 1)
            raise TemplateError(f"is not Jinja, at its line {line}: {error}") from None
        self._variables = variables

    def render(self, conversation: Conversation, add_generation_prompt: bool = False) -> Rendering:
        chunks, length = [], 0
        visits: list[tuple[int, bool]] = []
        marks: list[tuple[int, str]] = []

        def visit(item: Any = None) -> None:
            visits.append((length, isinstance(item, dict) and item.get("role") == "assistant"))

        def mark(caller: Callable[[], str]) -> str:
            marks.append((length, caller()))
            return marks[-1][1]

        try:
            for chunk in self._template.generate(
                self._variables,
                messages=[
                    {key: value for key, value in message.items() if value is not None}
                    for message in conversation.messages
                ],
                tools=conversation.tools,
                documents=None,
                add_generation_prompt=add_generation_prompt,
                jaxtrain_visit=visit,
                jaxtrain_mark=mark,
            ):
                chunks.append(chunk)
                length += len(chunk)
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
        item = nodes.Name(loop.target.name, "load")
        loop.body.insert(0, nodes.ExprStmt(_call("jaxtrain_visit", item)).set_lineno(loop.lineno))
        return [loop, nodes.ExprStmt(_call("jaxtrain_visit")).set_lineno(loop.lineno)]

    def visit_Macro(self, macro: nodes.Macro) -> nodes.Macro:
        return macro


class _GenerationTag(Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(_call("jaxtrain_mark"), [], [], body).set_lineno(line)


def _call(name: str, *arguments: nodes.Expr) -> nodes.Call:
    return nodes.Call(nodes.Name(name, "load"), list(arguments), [], None, None)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Jinja's own sorts keys and escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise(message: str) -> None:
    raise jinja2.TemplateError(message)
