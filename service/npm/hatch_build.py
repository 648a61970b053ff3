"""The build hook that adds the CodeMirror bundle and the examples to the package.

A build never fails for lack of Node or of the npm registry: the playground then uses a plain text area.
"""

import hashlib
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

NPM_DIRECTORY = Path("service/npm")
BUNDLE_INPUTS = ("package.json", "package-lock.json", "codemirror.js", "bundle.js")
BUNDLE_PATH = "service/kernelpost_service/playground/static/vendor/codemirror.js"
NPM_CI_ARGS = ["ci", "--omit=dev", "--ignore-scripts", "--no-audit", "--fetch-retries=0", "--fetch-timeout=20000"]


def compute_hash_line(root: Path) -> bytes:
    """Return the bundle's first line: a comment with the hash of the `BUNDLE_INPUTS` under `root`."""
    contents = b"".join((root / NPM_DIRECTORY / name).read_bytes() for name in BUNDLE_INPUTS)
    return f"// {hashlib.sha256(contents).hexdigest()}\n".encode()


def bundle_editor(root: Path) -> None:
    """Write the bundle under `root`, unless its first line shows that it is up to date."""
    hash_line = compute_hash_line(root)
    bundle = root / BUNDLE_PATH
    if bundle.exists() and bundle.read_bytes().startswith(hash_line):
        return

    # A temporary directory, so that concurrent builds do not share a node_modules.
    with tempfile.TemporaryDirectory() as build_directory:
        for name in BUNDLE_INPUTS:
            shutil.copy(root / NPM_DIRECTORY / name, build_directory)
        options: dict[str, Any] = {"cwd": build_directory, "check": True, "timeout": 120}
        subprocess.run(["npm", *NPM_CI_ARGS], **options)
        subprocess.run(["node", "bundle.js"], **options)
        bundle.parent.mkdir(exist_ok=True)
        bundle.write_bytes(hash_line + Path(build_directory, "dist/codemirror.js").read_bytes())


class PlaygroundHook(BuildHookInterface):  # type: ignore[type-arg]
    """Hatch calls `initialize` before each build."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        """Bundle the editor, and add it to the build. A wheel also gets a copy of the examples."""
        root = Path(self.root)
        try:
            bundle_editor(root)
        except (OSError, subprocess.SubprocessError) as error:
            self.app.display_warning(f"The playground will use a plain text area: no editor was bundled ({error})")
        build_data["artifacts"].append(f"/{BUNDLE_PATH}")
        if version != "editable":
            for example in root.glob("examples/*.yaml"):
                build_data["force_include"][str(example)] = f"kernelpost_service/playground/examples/{example.name}"
