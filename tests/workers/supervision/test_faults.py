import pytest

from kernelpost_testing.cluster import running_cluster
from kernelpost_testing.fault_injection import run_jobs_under_faults


@pytest.mark.opencl
def test_no_job_is_lost_while_each_kind_of_process_is_killed():
    with running_cluster() as cluster:
        statistics, violations = run_jobs_under_faults(cluster, job_count=60, fault_count=5, seed=1)
    assert violations == [] and statistics["ended once, correct and unchanged"] == 60
