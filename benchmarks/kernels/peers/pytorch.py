"""The adapter for PyTorch and torch.compile. It also computes the float64 reference that checks every result."""

import contextlib
import functools
import statistics
import warnings
from collections.abc import Callable

import torch
import torch._inductor.config
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.kernels.peers.protocol import (
    SAMPLE_STRIDE,
    CaseDescription,
    NotApplicableError,
    TensorFile,
    map_tensor,
    save_sample,
)
from benchmarks.kernels.peers.pytorch_programs import Program, make_program, make_reference_program
from benchmarks.kernels.peers.timing import measure_median_ms, measure_wall_ms

torch.set_grad_enabled(False)
torch.backends.cudnn.allow_tf32 = False
torch.backends.cudnn.benchmark = True
# The processes that warm the compile cache share the device, so their autotuning results must not be reused.
torch._inductor.config.autotune_local_cache = False
warnings.simplefilter("ignore", UserWarning)

_MAX_CYCLES_PER_MS = 2_000_000
"""At this clock rate or below, a delay lasts at least as long as requested."""
_DELAY_FACTOR = 2
"""The delay kernel's duration divided by the dispatch time."""
_DISPATCH_SAMPLE_COUNT = 7
_ROUNDED_OPERAND_TOLERANCE = 4
"""In units of the output dtype's epsilon, times the root mean square of the row."""

_timers: dict[str, list[Callable[[], float]]] = {}
"""For each peer, one timer per implementation of the current case."""
_reference: dict[str, torch.Tensor] = {}
"""The expected output of the current case, by workload name."""


def get_version() -> str:
    return str(torch.__version__)


def check_device() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def prepare_case(peer: str, case: CaseDescription, sample_path: str) -> None:
    _timers.pop(peer, None)
    run_program = _bind_program(peer, case)
    output = run_program()
    _save_output_sample(sample_path, output)
    implementations = [run_program]
    if peer == "PyTorch" and case["on_gpu"] and case["program"].startswith("attention"):
        # The default backend is not always the fastest. One that does not support the case raises.
        for backend in (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION):
            run_with_backend = functools.partial(_run_with_attention_backend, run_program, backend)
            with contextlib.suppress(RuntimeError):
                if (run_with_backend() - output).float().norm() <= 0.05 * output.float().norm():
                    implementations.append(run_with_backend)
    measure_ms = _measure_on_gpu if case["on_gpu"] else _measure_on_cpu
    _timers[peer] = [functools.partial(measure_ms, implementation) for implementation in implementations]


def measure_case(peer: str) -> float:
    return min(timer() for timer in _timers[peer])


def warm_compile_cache(case: CaseDescription) -> None:
    """Compile the case into torch.compile's cache on disk, and release the device memory."""
    _bind_program("torch.compile", case)()
    torch.cuda.empty_cache()


def compute_reference(case: CaseDescription, sample_path: str) -> None:
    """Evaluate the case in float64 for `check_output`, and save a sample of the result."""
    _reference.clear()
    device = "cuda" if case["on_gpu"] and torch.cuda.is_available() else "cpu"
    inputs = [_load_tensor(tensor, device) for tensor in case["inputs"].values()]
    inputs = [tensor.double() if tensor.is_floating_point() else tensor for tensor in inputs]
    # With cuDNN, each float64 convolution would be autotuned for a single use.
    torch.backends.cudnn.enabled = False
    try:
        expected = make_reference_program(case, device)(*inputs).double()
    finally:
        torch.backends.cudnn.enabled = True
    _save_output_sample(sample_path, expected)
    _reference[case["workload"]] = expected
    if device == "cuda" and torch.cuda.memory_reserved() > torch.cuda.mem_get_info()[1] // 4:
        torch.cuda.empty_cache()


def check_output(workload: str, output: TensorFile, tolerance: float, rounds_operand: bool) -> int:
    """Return the number of elements of `output` that differ from the reference by more than is allowed."""
    expected = _reference[workload]
    actual = _load_tensor(output, str(expected.device))
    if actual.shape != expected.shape:
        raise ValueError(f"the output has shape {list(actual.shape)}, expected {list(expected.shape)}")
    if not actual.is_floating_point():
        return int((actual.double() != expected).sum())
    limits = torch.finfo(actual.dtype)
    if rounds_operand:
        tolerance = max(tolerance, _ROUNDED_OPERAND_TOLERANCE * limits.eps)
    # Rows can differ in magnitude, as in causal attention, so the scale is the larger of the row's and the tensor's.
    row_mean_squares = torch.atleast_1d(expected).square().mean(-1, keepdim=True)
    scale = torch.maximum(row_mean_squares, row_mean_squares.mean()).sqrt()
    allowed = max(limits.eps, 1e-5) * expected.abs() + (tolerance * scale + limits.smallest_normal * limits.eps)
    # Negated, so that NaN counts as a mismatch.
    return int((~((actual.double() - expected).abs() <= allowed)).sum())


def measure_uncached_softmax_ms(scale: float, tensor: TensorFile, on_gpu: bool) -> float:
    """Return the time from a function that is in no cache to its result on the host."""
    torch.compiler.reset()
    program = torch.compile(lambda x: (x * scale).softmax(-1), dynamic=False)
    return measure_wall_ms(lambda: program(_load_tensor(tensor, _get_device(on_gpu))).cpu())


def _get_device(on_gpu: bool) -> str:
    if on_gpu and not torch.cuda.is_available():
        raise NotApplicableError("PyTorch finds no GPU")
    return "cuda" if on_gpu else "cpu"


def _load_tensor(tensor: TensorFile, device: str) -> torch.Tensor:
    array = map_tensor(tensor)
    # PyTorch does not accept the dtypes of `ml_dtypes`, so the data is passed as integers.
    bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
    return bits.view(getattr(torch, tensor["dtype"])).to(device, copy=True)


def _save_output_sample(path: str, output: torch.Tensor) -> None:
    save_sample(path, output.flatten()[::SAMPLE_STRIDE].double().cpu().numpy())


def _bind_program(peer: str, case: CaseDescription) -> Program:
    """Return a function without parameters that runs the case on its inputs."""
    device = _get_device(case["on_gpu"])
    program = make_program(case, device, for_compiler=peer == "torch.compile")
    if peer == "torch.compile":
        torch.compiler.reset()
        program = torch.compile(program, dynamic=False, fullgraph=True)
    return functools.partial(program, *(_load_tensor(tensor, device) for tensor in case["inputs"].values()))


def _run_with_attention_backend(run_program: Program, backend: SDPBackend) -> torch.Tensor:
    with sdpa_kernel(backend):
        return run_program()


def _measure_on_cpu(run_program: Program) -> float:
    return measure_median_ms(lambda: measure_wall_ms(run_program))


def _measure_on_gpu(run_program: Program) -> float:
    """Return the median time between CUDA events. As in the service, a delay kernel hides the host's dispatch time.

    The delay is fitted to the dispatch time. A longer one would let a power-limited GPU run at higher clock rates than
    it does for Kernelpost's kernels.
    """
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def enqueue_program(delay_ms: float) -> None:
        torch.cuda._sleep(int(delay_ms * _MAX_CYCLES_PER_MS))
        start.record()
        run_program()
        end.record()

    def measure_dispatch_ms() -> float:
        torch.cuda.synchronize()
        return measure_wall_ms(lambda: enqueue_program(0))

    delay_ms = _DELAY_FACTOR * statistics.median(measure_dispatch_ms() for _ in range(_DISPATCH_SAMPLE_COUNT))
    torch.cuda.synchronize()

    def measure_device_ms() -> float:
        enqueue_program(delay_ms)
        end.synchronize()
        return float(start.elapsed_time(end))

    return measure_median_ms(measure_device_ms)
