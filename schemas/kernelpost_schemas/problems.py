"""The body of every HTTP error response. It always holds at least one diagnostic."""

from pydantic import BaseModel, Field

from kernelpost_schemas.diagnostics import Diagnostic

PROBLEM_MEDIA_TYPE = "application/problem+json"


class Problem(BaseModel):
    """A problem document (RFC 9457)."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str = Field(description="The first error's message.")
    code: str = Field(description="The first error's code.")
    diagnostics: list[Diagnostic]
