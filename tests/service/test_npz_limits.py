"""A compressed `.npz` file counts against the limits with its unpacked size."""

import numpy as np

from kernelpost_testing.api import ApiClient, assert_problem
from tests.support.tensor_files import make_compressed_npz


def test_the_unpacked_size_is_limited_per_file_and_per_form(keyed_service):
    with ApiClient(keyed_service.url, "red-secret") as api:
        stored_bytes = api.get_metric("kernelpost_stored_bytes")
        assert_problem(api.post_job(files={"A": make_compressed_npz({"A": np.zeros(1 << 20)})}), 413, "limit-exceeded")
        three_mib = make_compressed_npz({"A": np.zeros(3 << 20, "u1")})
        assert_problem(api.post_job(files=dict.fromkeys("ABC", three_mib)), 413, "limit-exceeded")
        assert api.get_metric("kernelpost_stored_bytes") < stored_bytes + (1 << 20)
