"""The benchmark's workloads by name. Each peer implements them under the name in `Workload.peer_program`."""

from benchmarks.kernels.workloads import attention, convolution, matmul, memory_bound

WORKLOADS = {
    workload.name: workload
    for module in (memory_bound, matmul, attention, convolution)
    for workload in module.WORKLOADS
}
