"""The driver's `translate PTX_FILE STEM GCC_FLAGS...`: makes STEM.so and keeps the PTX as STEM.ptx."""

import subprocess
import sys
from pathlib import Path

from .emit import emit_module
from .parse import Parser, PtxError


def main() -> None:
    ptx_file, stem, *flags = sys.argv[1:]
    directory = Path(stem).parent.parent
    text = Path(ptx_file).read_text(errors="replace")
    Path(ptx_file).replace(f"{stem}.ptx")
    try:
        source = emit_module(Parser(text).parse_module())
    except PtxError as error:
        sys.exit(f"{error} (in {stem}.ptx)")
    output = f"{ptx_file}.so"  # renamed when complete, so that no other process loads a partial file
    command = ["gcc", "-O1", "-w", "-pipe", *flags, f"-I{directory}/driver", "-o", output, "-xc", "-"]
    if subprocess.run([*command, f"-L{directory}", "-lcuda", "-lm"], input=source, text=True, check=False).returncode:
        sys.exit(f"gcc failed on the translation of {stem}.ptx")
    Path(output).replace(f"{stem}.so")
