"""Parses YAML with the scalar rules that users expect, and keeps line numbers for diagnostics.

`1e-3` is a float, `010` is ten and `12:30` is a string. Keys are always strings and must be unique. Depth and alias
expansion are limited before any tree is built.
"""

import re
from collections.abc import Hashable, Iterable
from typing import Any, ClassVar, NamedTuple

import yaml

from kernelpost_schemas.diagnostics import DiagnosedError, Span, make_error

_TAG_PREFIX = "tag:yaml.org,2002:"
_SCALAR_PATTERNS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"(?i:true|false|yes|no|on|off)",
    "int": r"[-+]?(0x[0-9a-fA-F]+|0o[0-7]+|0b[01]+|[0-9]+(_[0-9]+)*)",
    "float": r"[-+]?((\.[0-9]+|[0-9]+(_[0-9]+)*(\.[0-9]*)?)([eE][-+]?[0-9]+)?|\.(inf|Inf|INF))|\.(nan|NaN|NAN)",
    "merge": r"<<",
}
_HINTS_BY_PROBLEM = {
    "mapping values": "quote a value that holds `: `, or write a spec as an indented block under `spec: |`",
    "found character": "indent with spaces, not tabs, and quote a value that starts with a symbol",
    "found a tab": "indent with spaces, not tabs",
}
MAX_DEPTH = 100
MAX_ALIASED_VALUES = 10_000_000
"""The limit on the total number of values that aliases expand to."""


class _Loader(yaml.CSafeLoader):
    """A safe loader that resolves scalars with `_SCALAR_PATTERNS`."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        None: [(_TAG_PREFIX + name, re.compile(f"({pattern})$")) for name, pattern in _SCALAR_PATTERNS.items()]
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        """Build a dict with string keys. Raise if a key is repeated."""
        line_by_key: dict[str, int] = {}
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in line_by_key:
                    message = f"the key `{key.value}` is given twice, first on line {line_by_key[key.value]}"
                    raise make_error("bad-request", message, _make_span(key.start_mark))
                line_by_key[key.value] = key.start_mark.line + 1
                if key.value != "<<":
                    key.tag = _TAG_PREFIX + "str"
        # The base class rewrites `<<` merge keys in place, and `Document` needs the original nodes.
        node_copy = yaml.MappingNode(node.tag, list(node.value), node.start_mark, node.end_mark)
        return super().construct_mapping(node_copy, deep)

    def construct_integer(self, node: yaml.ScalarNode) -> int:
        """Parse an integer. A leading zero does not make it octal."""
        return int(node.value, 10 if node.value.lstrip("+-").replace("_", "").isdigit() else 0)


_Loader.add_constructor(_TAG_PREFIX + "int", _Loader.construct_integer)


class Document(NamedTuple):
    """A YAML document's value, and its node tree, which has the line numbers."""

    value: Any
    root: yaml.Node

    def find_entry(self, path: Iterable[str | int]) -> tuple[int, yaml.Node]:
        """Return the line number and the value node of the entry at `path`. Keys that do not exist are skipped."""
        anchor_node = node = self.root
        for step in path:
            if isinstance(node, yaml.MappingNode):
                anchor_node, node = next((entry for entry in node.value if entry[0].value == step), (anchor_node, node))
            elif isinstance(node, yaml.SequenceNode) and isinstance(step, int) and step < len(node.value):
                anchor_node = node = node.value[step]
        return anchor_node.start_mark.line + 1, node


def _make_span(mark: Any) -> Span:
    """Return the span of the one character at a PyYAML mark."""
    return Span(mark.line + 1, mark.column + 1, mark.line + 1, mark.column + 2)


def _make_syntax_error(cause: yaml.MarkedYAMLError) -> DiagnosedError:
    """Convert a PyYAML error to a diagnostic, with a hint for the common mistakes."""
    problem = str(cause.problem)
    hint = next((hint for prefix, hint in _HINTS_BY_PROBLEM.items() if problem.startswith(prefix)), None)
    if not hint and cause.context and cause.context_mark:
        problem += f", {cause.context} from line {cause.context_mark.line + 1}"
    return make_error("bad-request", f"this is not valid YAML: {problem}", _make_span(cause.problem_mark), hint)


def _check_limits(text: str | bytes) -> None:
    """Enforce `MAX_DEPTH` and `MAX_ALIASED_VALUES` on the event stream.

    Older libyaml releases recurse without a limit, and a few nested aliases can expand to billions of values.
    """
    open_collections: list[tuple[str | None, int]] = []
    size_by_anchor: dict[str | None, int] = {}
    aliased_count = 0
    for event_count, event in enumerate(yaml.parse(text, _Loader)):
        if isinstance(event, yaml.CollectionEndEvent):
            anchor, start_count = open_collections.pop()
            size_by_anchor[anchor] = event_count + aliased_count - start_count
        elif isinstance(event, yaml.AliasEvent):
            is_circular = any(anchor == event.anchor for anchor, _ in open_collections)
            aliased_count += size_by_anchor.get(event.anchor, 1)
            if is_circular or aliased_count > MAX_ALIASED_VALUES:
                raise make_error(
                    "limit-exceeded",
                    f"aliases stand for over {MAX_ALIASED_VALUES:,} values",
                    _make_span(event.start_mark),
                )
        elif isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, event_count + aliased_count))
            if len(open_collections) > MAX_DEPTH:
                raise make_error(
                    "limit-exceeded", f"this is nested over {MAX_DEPTH} deep", _make_span(event.start_mark)
                )


def parse_documents(text: str | bytes) -> list[Document]:
    """Return the non-empty documents in `text`. The line numbers in errors refer to `text`."""
    loader = _Loader(text)
    documents = []
    try:
        _check_limits(text)
        while loader.check_node():
            root = loader.get_node()
            assert root is not None
            documents.append(Document(loader.construct_document(root), root))
    except yaml.MarkedYAMLError as cause:
        raise _make_syntax_error(cause) from None
    except yaml.reader.ReaderError as cause:
        message = f"this is not UTF-8 text: {cause.reason} at byte {cause.position}"
        raise make_error("bad-request", message, hint="save the file as UTF-8") from None
    except ValueError as cause:
        raise make_error("bad-request", f"this is not valid YAML: {cause}") from None
    finally:
        loader.dispose()
    return [document for document in documents if document.value is not None]


def parse_first_document(text: str | bytes) -> Any:
    """Return the value of the first non-empty document, or None."""
    return next((document.value for document in parse_documents(text)), None)
