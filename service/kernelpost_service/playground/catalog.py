"""The catalog that the page loads at start-up: the examples, the spec language's names and the option values.

It is derived from the compiler and the schemas, so the page keeps no copy of those lists.
"""

from functools import cache
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ConfigDict

from kernelpost_compiler.frontend import CONSTANTS, DIRECTIVES, FUNCTION_NAMES
from kernelpost_schemas import yaml_text
from kernelpost_schemas.dtypes import DType
from kernelpost_schemas.matrix import expand_matrix
from kernelpost_schemas.request import JobOptions, JobRequest

_PACKAGED_EXAMPLES = Path(__file__).parent / "examples"
_REPOSITORY_EXAMPLES = Path(__file__).parents[3] / "examples"
EXAMPLES_DIRECTORY = _PACKAGED_EXAMPLES if _PACKAGED_EXAMPLES.is_dir() else _REPOSITORY_EXAMPLES


class Example(BaseModel):
    """An entry of the Examples menu."""

    model_config = ConfigDict(ser_json_inf_nan="strings")

    name: str
    title: str
    description: str
    request: dict[str, Any]


class Catalog(BaseModel):
    """The body of `/playground/catalog.json`."""

    model_config = ConfigDict(ser_json_inf_nan="strings")

    examples: list[Example]
    functions: list[str]
    primitives: list[str]
    constants: list[str]
    dtypes: list[str]
    dtype_aliases: list[str]
    choices: dict[str, list[str]]
    has_editor: bool


def _load_example(path: Path) -> Example:
    """Load the first variant of a case file. Its first two lines are comments: the title and the description."""
    text = path.read_text(encoding="utf-8")
    title, description = (line.removeprefix("#").strip() for line in text.splitlines()[:2])
    fields = expand_matrix(yaml_text.parse_first_document(text))[0].fields
    # The expected outputs would be wrong after the first edit. The page verifies against the reference instead.
    request = {name: value for name, value in fields.items() if name in JobRequest.model_fields and name != "expect"}
    return Example(name=path.stem, title=title, description=description, request=request)


@cache
def build_catalog(*, has_editor: bool) -> Catalog:
    """Build the catalog. `has_editor` tells the page whether the CodeMirror bundle exists."""
    return Catalog(
        examples=[_load_example(path) for path in sorted(EXAMPLES_DIRECTORY.glob("*.yaml"))],
        functions=sorted(FUNCTION_NAMES),
        primitives=list(DIRECTIVES),
        constants=list(CONSTANTS),
        dtypes=list(DType),
        dtype_aliases=[alias for dtype in DType for alias in dtype.aliases],
        choices={name: list(get_args(JobOptions.model_fields[name].annotation)) for name in ("precision", "f16")},
        has_editor=has_editor,
    )
