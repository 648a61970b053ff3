"""Writes JUnit XML for CI systems. The result is well-formed, whatever characters the names and messages hold."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple
from xml.etree import ElementTree

from kernelpost_schemas.verification import Verification
from kernelpost_schemas.verification_text import count_unchecked, describe_incomplete_outputs

_ILLEGAL_XML_CHARACTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_TAG_BY_OUTCOME = {"failed": "failure", "error": "error", "skipped": "skipped"}


class CaseReport(NamedTuple):
    """The content of one `<testcase>` element."""

    name: str
    seconds: float
    outcome: Literal["passed", "failed", "error", "skipped"]
    message: str = ""
    text: str = ""
    verification: Verification | None = None


def render_junit_xml(suite_name: str, cases: Sequence[CaseReport]) -> bytes:
    """Return a UTF-8 document with one test suite that holds `cases`."""
    counts = Counter(case.outcome for case in cases)
    totals = {
        "name": _replace_illegal_characters(suite_name),
        "tests": str(len(cases)),
        "failures": str(counts["failed"]),
        "errors": str(counts["error"]),
        "skipped": str(counts["skipped"]),
        "time": f"{sum(case.seconds for case in cases):.6f}",
    }
    root = ElementTree.Element("testsuites", totals)
    suite = ElementTree.SubElement(root, "testsuite", totals)
    for case in cases:
        attributes = {
            "classname": totals["name"],
            "name": _replace_illegal_characters(case.name),
            "time": f"{case.seconds:.6f}",
        }
        element = ElementTree.SubElement(suite, "testcase", attributes)
        if unchecked_count := count_unchecked(case.verification):
            properties = ElementTree.SubElement(element, "properties")
            ElementTree.SubElement(properties, "property", name="unchecked_elements", value=str(unchecked_count))
        text = _replace_illegal_characters(
            "\n".join(filter(None, [case.text, *describe_incomplete_outputs(case.verification)]))
        )
        if case.outcome != "passed":
            ElementTree.SubElement(
                element, _TAG_BY_OUTCOME[case.outcome], message=_replace_illegal_characters(case.message)
            ).text = text
        elif text:
            ElementTree.SubElement(element, "system-out").text = text
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)
    return document


def _replace_illegal_characters(text: str) -> str:
    """Replace each character that XML 1.0 forbids, even when escaped, with U+FFFD."""
    return _ILLEGAL_XML_CHARACTERS.sub("\ufffd", text)
