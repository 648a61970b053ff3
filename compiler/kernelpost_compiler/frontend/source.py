"""Parses spec text into a syntax tree, and maps nodes back to source spans and text.

Invariant: the tree is at most `MAX_DEPTH` deep, and spans count characters of the original text from 1.
"""

import ast
import re
import unicodedata
import warnings
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate

from kernelpost_schemas.diagnostics import DiagnosedError, Span, make_error

MAX_DEPTH = 200
_LEAF_NODES = (ast.Name, ast.Constant)
_MAX_QUOTE_LENGTH = 120
_REJECTED_CHARACTERS = re.compile("[{\0\ud800-\udfff]")
"""Python's parser takes quadratic time on an f-string's braces, and reports no location for NUL or a surrogate."""
_CURLY_QUOTED = re.compile("[\u2018-\u201f]([\\w.]+)[\u2018-\u201f]")
_LOOKALIKES = {
    **dict.fromkeys("\u2018\u2019\u201c\u201d\u201e", '"'),
    **dict.fromkeys("\u2010\u2011\u2013\u2014\u2212", "-"),
    **dict.fromkeys("\u00b7\u00d7\u22c5", "*"),
    "\u00f7": "/",
    "\u2264": "<=",
    "\u2265": ">=",
    "\u2260": "!=",
    "\u221e": "inf",
}
_HINT_BY_SYNTAX_PATTERN = {
    r"^\s*(```|>>>)": "remove the code fence or prompt, which is no part of the spec",
    r"^\s*(//|/\*)": "a comment begins with `#`",
    r"^\s*for\b": "a spec has no loops: `B[i] = A[i] * 2` defines every element",
    r"&&": "`and` takes the place of `&&`",
    r"\|\|": "`or` takes the place of `||`",
    r"!(?!=)": "`(not x)` takes the place of `!x`",
    r"\?": "a choice reads `a if condition else b`",
    r"\[\s*\]": "a tensor of rank 0 has no brackets, as in `s: float32`",
    r"\d\.\d*f\b": "a number has no suffix: it takes the type of the other operand",
    r"\bfor\b.*,\s*default\s*=": "as in `max((A[k] for k in range(i)), default=0)`",
    r"^\s*\w+\s*,[\w\s,]*:": "each tensor has a declaration of its own",
    r"\b\d+[A-Za-z]\b": "a product needs its `*`",
    r"^\s*\w+\s+\w+\s*\[": "a declaration reads `A: float32[n]`",
}


class Source:
    """A spec's lines without comments, and its parsed statements."""

    def __init__(self, spec: str) -> None:
        # No valid string literal in a spec contains `#`, so every `#` starts a comment.
        self.lines = [line.partition("#")[0] for line in re.split(r"\r\n|\r|\n", spec.removeprefix("\ufeff"))]
        first_line = next((line for line in self.lines if line.strip()), "")
        indent = first_line[: len(first_line) - len(first_line.lstrip(" \t"))]
        self._indent_widths = [len(indent) if line.startswith(indent) else 0 for line in self.lines]
        self._dedented_lines = [line.removeprefix(indent) for line in self.lines]
        self._columns_by_line: dict[int, dict[int, int]] = {}
        self.statements = self._parse_statements()
        self.names = frozenset(self._iter_identifiers())
        """Every identifier in the text."""

    def get_span(self, node: ast.expr | ast.stmt | ast.keyword) -> Span:
        """Return the span of `node` in the original text."""
        end_line = node.end_lineno or node.lineno
        start, end = (
            self._get_column(node.lineno, node.col_offset),
            self._get_column(end_line, node.end_col_offset or 0),
        )
        return Span(node.lineno, start, end_line, end)

    def get_text(self, span: Span) -> str:
        """Return the text at `span` for a message: on one line, and abbreviated if it is long."""
        text = self._get_full_text(span)
        return text if len(text) <= _MAX_QUOTE_LENGTH else text[: _MAX_QUOTE_LENGTH - 3] + "..."

    def is_abbreviated(self, span: Span) -> bool:
        """Return whether messages shorten the text at `span`. A replacement cannot be built from shortened text."""
        return len(self._get_full_text(span)) > _MAX_QUOTE_LENGTH

    def suggest_cast(self, dtype: str, span: Span) -> str:
        """Return a hint to cast the expression at `span` to `dtype`."""
        return f"wrap it in `{dtype}(...)`" if self.is_abbreviated(span) else f"write `{dtype}({self.get_text(span)})`"

    def is_operand(self, node: ast.expr) -> bool:
        """Return whether an operator, subscript or attribute applies to `node`, so that precedence matters there."""
        return node in self._operands

    @cached_property
    def _operands(self) -> set[ast.AST]:
        operands: set[ast.AST] = set()
        for node in (node for statement in self.statements for node in ast.walk(statement)):
            if isinstance(node, ast.BinOp | ast.UnaryOp | ast.Compare):
                operands.update(ast.iter_child_nodes(node))
            elif isinstance(node, ast.Subscript | ast.Attribute):
                operands.add(node.value)
        return operands

    def _get_full_text(self, span: Span) -> str:
        """Return the text at `span`, joined into one line."""
        first, *rest = self.lines[span.line - 1 : span.end_line]
        if rest:
            lines = [first[span.column - 1 :], *rest[:-1], rest[-1][: span.end_column - 1]]
            return " ".join(line.strip().removesuffix("\\") for line in lines)
        return first[span.column - 1 : span.end_column - 1]

    def quote_node(self, node: ast.expr | ast.stmt | ast.keyword) -> str:
        """Return the text of `node` for a message."""
        return self.get_text(self.get_span(node))

    def _get_column(self, line: int, offset: int) -> int:
        """Convert an `ast` byte offset in the dedented line to a 1-based character column in the original line."""
        text = self._dedented_lines[line - 1]
        if not text.isascii():
            if line not in self._columns_by_line:
                starts = accumulate((len(character.encode()) for character in text), initial=0)
                self._columns_by_line[line] = {start: column for column, start in enumerate(starts)}
            offset = self._columns_by_line[line].get(offset, len(text))
        return self._indent_widths[line - 1] + offset + 1

    def _parse_statements(self) -> list[ast.stmt]:
        """Parse the dedented text, converting every parser failure to a diagnostic."""
        for line_number, line in enumerate(self.lines, 1):
            if match := _REJECTED_CHARACTERS.search(line):
                span = Span(line_number, match.start() + 1, line_number, match.end() + 1)
                if match[0] == "{":
                    raise make_error("syntax", "a spec has no braces", span, "a definition reads `B[i] = A[i] * 2`")
                raise make_error("syntax", f"U+{ord(match[0]):04X} is not text", span, "save the spec as UTF-8")
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.parse("\n".join(self._dedented_lines)).body
        except RecursionError, MemoryError:
            raise _make_depth_error(None) from None
        except SyntaxError as failure:
            raise self._convert_syntax_error(failure) from None

    def _convert_syntax_error(self, failure: SyntaxError) -> DiagnosedError:
        """Return Python's syntax error as a diagnostic, with a hint for common mistakes."""
        line_number = min(max(failure.lineno or 1, 1), len(self.lines))
        line, indent_width = self.lines[line_number - 1], self._indent_widths[line_number - 1]
        column = min(indent_width + max(failure.offset or 1, 1), len(line) + 1)
        end = indent_width + (failure.end_offset or 0) if failure.end_lineno == line_number else 0
        span = Span(line_number, column, line_number, max(min(end, len(line) + 1), column + 1))
        if "too many nested" in failure.msg:
            return _make_depth_error(span)
        if "integer string conversion" in failure.msg:
            return make_error("limit-exceeded", "an integer on this line is too large for any type", span)
        if isinstance(failure, IndentationError) and "expected an" not in failure.msg:
            hint = "begin every statement with the same spaces or tabs as the first"
            return make_error("syntax", "this line is indented unlike the first statement", span, hint)
        if match := re.search(r"U\+([0-9A-F]{4,6})", failure.msg):
            character = chr(int(match[1], 16))
            start = max(line.find(character), 0)
            quoted = _CURLY_QUOTED.match(line, start)
            hint = f'write `"{quoted[1]}"`' if quoted else _suggest_ascii_replacement(character)
            end = quoted.end() if quoted else start + 1
            return make_error("syntax", failure.msg, Span(line_number, start + 1, line_number, end + 1), hint)
        hints = (hint for pattern, hint in _HINT_BY_SYNTAX_PATTERN.items() if re.search(pattern, line[:1000]))
        return make_error("syntax", failure.msg, span, next(hints, None))

    def _iter_identifiers(self) -> Iterator[str]:
        """Yield every identifier. Walks iteratively, and rejects a tree that is too deep for the recursive passes."""
        for statement in self.statements:
            level: list[ast.AST] = [statement]
            for _ in range(MAX_DEPTH + 1):
                yield from [node.id for node in level if isinstance(node, ast.Name)]
                inner_nodes = [node for node in level if not isinstance(node, _LEAF_NODES)]
                level = [child for node in inner_nodes for child in ast.iter_child_nodes(node) if child._fields]
                if not level:
                    break
            else:
                raise _make_depth_error(self.get_span(statement))


def _suggest_ascii_replacement(character: str) -> str:
    """Return a hint for a `character` that Python's tokenizer rejects."""
    if character.isspace():
        return "type a plain space in its place"
    if unicodedata.category(character) in ("Cc", "Cf"):
        return "remove it"
    decomposition = unicodedata.decomposition(character)
    if decomposition.startswith("<super>"):
        return "a power reads `A ** 2`"
    replacement = (
        unicodedata.normalize("NFKC", character) if decomposition.startswith("<wide>") else _LOOKALIKES.get(character)
    )
    return (
        f"write `{replacement}`"
        if replacement and replacement.isascii()
        else "use ASCII operators, and functions such as `sqrt`"
    )


def _make_depth_error(span: Span | None) -> DiagnosedError:
    message = f"an expression is nested more than {MAX_DEPTH} deep"
    return make_error("limit-exceeded", message, span, "give its parts names, in statements of their own")
