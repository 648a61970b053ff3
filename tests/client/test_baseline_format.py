"""A baseline file from an earlier release stays usable.

`data/baseline_v1/baseline.json` is the output of `kernelpost test kernels --baseline baseline.json --update-baseline`
at commit 374e5a3. It must never be regenerated.
"""

import json
import shutil
from pathlib import Path

from kernelpost.suite.baseline import Baseline
from kernelpost.suite.cases import read_suite
from kernelpost_schemas.jobs import DeviceUsed

FIXTURE = Path(__file__).parent / "data" / "baseline_v1"


def test_every_entry_is_found_by_its_case_and_device():
    stored = json.loads((FIXTURE / "baseline.json").read_bytes())["cases"]
    baseline = Baseline(FIXTURE / "baseline.json", must_exist=True)
    cases = {case.name.removeprefix(f"{FIXTURE.as_posix()}/"): case for case in read_suite([FIXTURE / "kernels"])}
    assert cases.keys() == stored.keys() and len(cases) == 4
    for case_key, case in cases.items():
        ((device_key, expected),) = stored[case_key].items()
        target, _, name = device_key.partition(": ")
        assert baseline.get_timing(case, DeviceUsed(target=target, name=name)).model_dump() == expected


def test_rewriting_the_file_changes_no_byte(tmp_path):
    path = Path(shutil.copy(FIXTURE / "baseline.json", tmp_path))
    Baseline(path, must_exist=True).save_timings([])
    assert path.read_bytes() == (FIXTURE / "baseline.json").read_bytes()
