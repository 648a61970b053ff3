"""Compare the generated source and launches of two commits: `python tools/compare_codegen.py BASE [OTHER]`.

The corpus (examples, benchmark workloads and fuzzed specs) is built once from the working tree, so both sides lower
the same specs. Each side lowers them with its own compiler, in a process of its own, and the dump of a commit is
cached. Generated identifiers are numbered in order of appearance, so that renaming them is not a difference. A name
of another length can still move a subexpression into a temporary, since the printer limits the length of operands.

Without OTHER, BASE is compared with the working tree. The exit status is 1 if any plan differs.
"""

import argparse
import difflib
import hashlib
import json
import os
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

type Json = dict[str, Any]

REPOSITORY = Path(__file__).resolve().parent.parent
CACHE_DIRECTORY = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kernelpost" / "codegen"
PACKAGE_DIRECTORIES = ("compiler", "schemas")
LARGE_SIZES = (2, 8, 96, 1021, 4096, 2**16, 1_000_003)

_OPENCL_TARGET = {"language": "opencl", "max_grid": (2**31 - 1,) * 3, "parameter_bytes": 1024}
OPENCL_TARGETS: dict[str, Json] = {
    "pocl": _OPENCL_TARGET
    | {
        "kind": "cpu",
        "platform": "Portable Computing Language",
        "compute_units": 8,
        "max_threads": 4096,
        "max_block": (4096, 4096, 4096),
        "shared_bytes": 2**20,
        "vector_bytes": 64,
        "cache_bytes": 2**25,
        "has_avx512_dot_product": True,
        "has_avx512_bfloat16_conversion": True,
    },
    "opencl-gpu": _OPENCL_TARGET
    | {"kind": "gpu", "compute_units": 60, "max_threads": 256, "max_block": (256, 256, 256), "shared_bytes": 2**16},
}
OPENCL_TARGETS["pocl-avx2"] = OPENCL_TARGETS["pocl"] | {
    "vector_bytes": 32,
    "has_avx512_dot_product": False,
    "has_avx512_bfloat16_conversion": False,
}
OPENCL_TARGETS["pocl-as-gpu"] = OPENCL_TARGETS["pocl"] | {"kind": "gpu", "vector_bytes": 16, "native_half": True}
DEFAULT_TARGETS = ("pocl", "opencl-gpu", "sm_75", "sm_90")

# Names that `ir.builder` makes end in an underscore. Kernels and helper functions are found by their definitions.
_VARIABLE = r"\b[A-Za-z]\w*_\b"
_DEFINITION = re.compile(r"^(?:static inline|__device__|kernel|extern \"C\") .*?(\w+)\((?:$|[^()]*\)$)", re.MULTILINE)


def build_corpus(seed_count: int) -> dict[str, Json]:
    """Return the jobs to lower by name, each with `spec`, `dtype`, `sizes` and the fields of `Options`."""
    sys.path.insert(0, str(REPOSITORY))
    import yaml

    from benchmarks.kernels.workloads import WORKLOADS
    from tests.fuzz.generator import generate_case

    corpus: dict[str, Json] = {}
    for path in sorted((REPOSITORY / "examples").glob("*.yaml")):
        example = yaml.safe_load(path.read_text())
        if isinstance(example.get("spec"), str):
            corpus[path.stem] = {"spec": example["spec"], "dtype": "float16", "sizes": example.get("sizes", {})}
    for name, workload in WORKLOADS.items():
        for size_class, dtype in (("small", "float16"), ("large_on_gpu", "bfloat16"), ("awkward", "float32")):
            sizes = dict(zip(workload.dims.split(), getattr(workload, size_class), strict=True))
            corpus[f"{name} {size_class}"] = {"spec": workload.spec, "dtype": dtype, "sizes": sizes}
    for seed in range(seed_count):
        case, choose = generate_case(seed, 0.002), random.Random(seed).choice
        sizes = {name: choose((value, *LARGE_SIZES)) if seed % 2 else value for name, value in case.sizes.items()}
        options = {name: str(case.options[name]) for name in ("dtype", "precision", "f16")}
        corpus[f"seed {seed}"] = {"spec": case.spec, "sizes": sizes, **options}
    return corpus


def dump_plans(corpus: dict[str, Json], target_names: list[str]) -> dict[str, str]:
    """Lower each job for each target with the compiler on `sys.path`, and return each plan as text."""
    from kernelpost_compiler import frontend
    from kernelpost_compiler.backends.cuda.architectures import make_cuda_target
    from kernelpost_compiler.options import Options
    from kernelpost_compiler.pipeline import lower_program
    from kernelpost_compiler.target import Target
    from kernelpost_schemas.diagnostics import DiagnosedError
    from kernelpost_schemas.dtypes import DType

    dump = {}
    for target_name in target_names:
        fields = OPENCL_TARGETS.get(target_name)
        target = Target(**fields) if fields else make_cuda_target(int(target_name.removeprefix("sm_")))
        for name, job in corpus.items():
            options = Options(precision=job.get("precision", "wide"), f16=job.get("f16", "auto"))
            try:
                program = frontend.check(job["spec"], dtype=DType(job["dtype"]), sizes=job["sizes"])
                text = format_plan(lower_program(program, target, options))
            except DiagnosedError as error:
                text = f"rejected: {error.diagnostics[0].code}"
            dump[f"{name} for {target_name}"] = text
    return dump


def format_plan(plan: Any) -> str:
    """Return the source, launches, allocations and tuning parameters of `plan`."""
    lines = [plan.source, f"allocations: {plan.allocations}"]
    lines += [
        f"{launch.kernel} {launch.grid} {launch.block} {launch.shared_bytes} {launch.args}" for launch in plan.launches
    ]
    lines += [f"{name}: {tuple(parameter)}" for name, parameter in plan.tuning_parameters.items()]
    lines.append(f"diagnostics: {[diagnostic.code for diagnostic in (*plan.diagnostics, *plan.faults)]}")
    return "\n".join(lines)


def normalize_identifiers(text: str) -> str:
    """Number the functions in `text`, and the parameters and variables of each function, in order of appearance."""
    functions = {name: f"f{number}" for number, name in enumerate(_DEFINITION.findall(text))}
    text = re.sub(r"\w+", lambda match: functions.get(match[0], match[0]), text)

    def number_variables(function: str) -> str:
        if head := re.search(r"^(?:static inline|__device__) .*$", function, re.MULTILINE):
            parameters = {name: f"p{number}" for number, name in enumerate(re.findall(r"(\w+)[,)]", head[0]))}
            function = re.sub(r"\w+", lambda match: parameters.get(match[0], match[0]), function)
        variables: dict[str, str] = {}
        return re.sub(_VARIABLE, lambda match: variables.setdefault(match[0], f"v{len(variables)}"), function)

    return "\n}\n".join(map(number_variables, text.split("\n}\n")))


def run_dump(checkout: Path, request: str) -> str:
    """Run `dump_plans` with the packages of `checkout`, through that checkout's copy of this script if it has one."""
    script = checkout / "tools" / Path(__file__).name
    python_path = os.pathsep.join(str(checkout / directory) for directory in PACKAGE_DIRECTORIES)
    command = [sys.executable, str(script if script.exists() else __file__), "--dump"]
    return subprocess.check_output(command, input=request, text=True, env=os.environ | {"PYTHONPATH": python_path})


def load_dump(revision: str | None, request: str) -> dict[str, str]:
    """Return the dump of `revision`, from the cache if possible; or that of the working tree for None."""
    if revision is None:
        return dict(json.loads(run_dump(REPOSITORY, request)))
    git = ["git", "-C", str(REPOSITORY)]
    commit = subprocess.check_output([*git, "rev-parse", "--verify", f"{revision}^{{commit}}"], text=True).strip()
    cache_file = CACHE_DIRECTORY / f"{commit}-{hashlib.sha256(request.encode()).hexdigest()[:16]}.json"
    if not cache_file.exists():
        with tempfile.TemporaryDirectory() as checkout:
            subprocess.run(
                ["tar", "-x", "-C", checkout], input=subprocess.check_output([*git, "archive", commit]), check=True
            )
            dump = run_dump(Path(checkout), request)
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        temporary_file = cache_file.with_suffix(f".{os.getpid()}")
        temporary_file.write_text(dump)
        temporary_file.replace(cache_file)
    return dict(json.loads(cache_file.read_text()))


def report_differences(base: dict[str, str], other: dict[str, str], max_diffs: int) -> int:
    """Print the first `max_diffs` differences and a summary, and return the number of plans that differ."""
    base, other = ({name: normalize_identifiers(text) for name, text in dump.items()} for dump in (base, other))
    changed = [name for name in base if base[name] != other[name]]
    for name in changed[:max_diffs]:
        diff = difflib.unified_diff(base[name].splitlines(), other[name].splitlines(), name, name, lineterm="", n=2)
        print(*list(diff)[:40], sep="\n")
    rejected_count = sum(text.startswith("rejected") for text in base.values())
    print(f"{len(changed)} of {len(base)} plans differ ({rejected_count} jobs are rejected at the base)")
    return len(changed)


def main() -> None:
    if sys.argv[1:] == ["--dump"]:
        json.dump(dump_plans(*json.load(sys.stdin)), sys.stdout)
        return
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("base", help="a commit")
    parser.add_argument("other", nargs="?", help="a commit (default: the working tree)")
    parser.add_argument("--seeds", type=int, default=500, help="the number of fuzzed specs")
    parser.add_argument("--targets", nargs="+", default=DEFAULT_TARGETS, help=f"sm_NN or {', '.join(OPENCL_TARGETS)}")
    parser.add_argument("--diffs", type=int, default=3, help="the number of differences to print")
    arguments = parser.parse_args()
    request = json.dumps([build_corpus(arguments.seeds), arguments.targets])
    base, other = (load_dump(revision, request) for revision in (arguments.base, arguments.other))
    sys.exit(report_differences(base, other, arguments.diffs) > 0)


if __name__ == "__main__":
    main()
