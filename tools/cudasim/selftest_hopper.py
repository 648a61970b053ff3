"""Tests of mbarrier, bulk copies, tensor maps, wgmma and clusters. `python selftest.py` runs them too."""

import ctypes
import enum
import functools
import itertools
import json
import math
import struct
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from cuda.bindings import driver
from numpy.testing import assert_allclose, assert_array_equal

from selftest import (
    BF16,
    CC,
    E4M3,
    E5M2,
    F16,
    HERE,
    POISON,
    Array,
    compile_source,
    context,  # noqa: F401 (an autouse fixture)
    cuda,
    distribute_fragment,
    i32,
    launch_with_arrays,
    libcuda,
    rng,
    run_in_new_process,
)

pytestmark = pytest.mark.skipif(CC != 90, reason="needs compute capability 9.0")
SOURCE = (HERE / "selftest_hopper.cu").read_text()
SWIZZLE_SPANS = (16, 32, 64, 128)  # in bytes, in the order of CUtensorMapSwizzle; 16 is no swizzle
TENSOR_MAP_OFFSET = 48  # of a first parameter that is aligned to 64 bytes
DATA_TYPES = {"uint8": 0, "uint16": 1, "int32": 3, "float16": 6, "float32": 7, "float64": 8}
Defect = enum.IntEnum(
    "Defect",
    "NONE NO_MBARRIER_WAIT NO_RETRY WRONG_PARITY TOO_FEW_BYTES EARLY_RELEASE NO_WGMMA_COMMIT NO_WGMMA_WAIT "
    "WRONG_SWIZZLE NO_STORE_COMMIT NO_STORE_WAIT EARLY_STORE",
    start=0,
)


@functools.cache
def compile_kernels() -> bytes:
    return compile_source(SOURCE, target_suffix="a")


@functools.cache
def load_kernels() -> Any:
    return cuda.module_from_buffer(compile_kernels())


def launch_kernel(name: str, grid: tuple[int, ...], thread_count: int, *arguments: Any, shared: int = 0) -> None:
    """Launch the kernel `name`. Bytes are passed by value and an int as 32 bits. A tensor map must come first."""
    if isinstance(arguments[0], bytes):
        arguments = (bytes(TENSOR_MAP_OFFSET), *arguments)
    values = [np.void(a) if isinstance(a, bytes) else i32(a) if isinstance(a, int) else a for a in arguments]
    launch_with_arrays(name, grid, (thread_count,), *values, module=load_kernels(), shared=shared)
    cuda.Context.synchronize()


def encode_tensor_map(
    address: Any, tensor: Array, box: tuple[int, ...], span: int = 16, steps: tuple[int, ...] = (), fill: int = 0
) -> bytes:
    """`box` and `steps` are in NumPy's axis order."""
    status, tensor_map = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType(DATA_TYPES[tensor.dtype.name]),
        tensor.ndim,
        int(address),
        [driver.cuuint64_t(size) for size in tensor.shape[::-1]],
        [driver.cuuint64_t(stride) for stride in tensor.strides[-2::-1]],
        [driver.cuuint32_t(size) for size in box[::-1]],
        [driver.cuuint32_t(step) for step in steps[::-1] or (1,) * tensor.ndim],
        driver.CUtensorMapInterleave(0),
        driver.CUtensorMapSwizzle(SWIZZLE_SPANS.index(span)),
        driver.CUtensorMapL2promotion(0),
        driver.CUtensorMapFloatOOBfill(fill),
    )
    assert status == driver.CUresult.CUDA_SUCCESS
    return ctypes.string_at(tensor_map.getPtr(), 128)


def pack_coordinates(origin: tuple[int, ...]) -> bytes:
    return struct.pack("5i", *(*origin[::-1], 0, 0, 0, 0)[:5])


def apply_swizzle(data: Array, span: int, first_line: int = 0) -> Array:
    """Return the bytes of `data` with the chunks of each 128-byte line permuted. The function is its own inverse."""
    lines = np.ascontiguousarray(data).view("u1").reshape(-1, 8, 16)
    permuted = [line[np.arange(8) ^ index % (span // 16)] for index, line in enumerate(lines, first_line)]
    return np.concatenate(permuted).ravel()


# Targets


def test_kernels_are_valid_for_ptxas() -> None:
    assert compile_source(SOURCE, cubin=True, target_suffix="a")


PRODUCT = "wgmma.mma_async.sync.aligned"


@pytest.mark.parametrize(
    ("target", "body", "message"),
    [
        ("90", "wgmma.fence.sync.aligned;", "requires .target sm_90a"),
        ("90", "setmaxnreg.dec.sync.aligned.u32 40;", "requires .target sm_90a"),
        ("80", "cp.async.bulk.commit_group;", "requires .target sm_90"),
        ("80", "mbarrier.try_wait.parity.b64 p, [d], 0;", "requires .target sm_90"),
        ("80", "mov.u32 r0, %cluster_ctarank;", "requires .target sm_90"),
        ("90a", "setmaxnreg.inc.sync.aligned.u32 100;", "not a multiple of 8"),
        ("90a", "setmaxnreg.dec.sync.aligned.u32 16;", "from 24 to 256"),
        ("90a", "mbarrier.arrive.shared::cluster.b64 d, [r0];", "must be _"),
        ("90a", "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [d, {r0}], [r1];", "with 2 coordinates"),
        ("90a", f"{PRODUCT}.m64n8k32.f32.f16.f16 {{r0, r1, r2, r3}}, d, d, p, 1, 1, 0, 0;", "shape and types"),
        ("90a", f"{PRODUCT}.m64n16k16.f32.f16.f16 {{r0, r1, r2, r3}}, d, d, p, 1, 1, 0, 0;", "has 4 elements"),
        ("90a", f"{PRODUCT}.m64n8k16.f32.f16.f16 {{r0, r1, r2, r3}}, d, d, p, 2, 1, 0, 0;", "imm-scale-a is 2"),
        ("90a", f"{PRODUCT}.m64n8k32.f32.e4m3.e4m3 {{r0, r1, r2, r3}}, d, d, p, 1, 1, 0, 1;", "too many operands"),
    ],
)
def test_refused_instructions(target: str, body: str, message: str) -> None:
    registers = ".reg .b32 r<4>; .reg .b64 d; .reg .pred p;"
    ptx = f".version 8.0\n.target sm_{target}\n.address_size 64\n.entry k() {{ {registers} {body} ret; }}\0"
    with pytest.raises(cuda.LogicError, match=f"a PTX JIT compilation failed.*{message}"):
        cuda.module_from_buffer(ptx.encode())


def test_older_device_refuses_sm_90a_and_tensor_maps() -> None:
    prelude = "import ctypes, os, sys; lib = ctypes.CDLL('libcuda.so.1'); out = ctypes.create_string_buffer(128)"
    script = "lib.cuInit(0); lib.cuCtxCreate_v2(out, 0, 0)\n"
    script += "print(lib.cuModuleLoadData(out, sys.stdin.buffer.read()), lib.cuTensorMapEncodeTiled(*[0] * 12))"
    assert run_in_new_process(script, "--cc=8.9", prelude=prelude, ptx=compile_kernels())[0] == "218 801"


# mbarrier


def test_mbarrier_ring() -> None:
    launch_kernel("pass_values", (2,), 64, out := np.zeros(7 * 32, "i4"), 7)
    assert_array_equal(out, np.arange(7 * 32))


def test_mbarrier_counts_and_timeout() -> None:
    launch_kernel("step_mbarrier", (1,), 1, out := np.full(7, -1, "i4"))
    assert out.tolist() == [4, 0, 0, 1, 0, 1, 100]


def test_cp_async_arrives_on_mbarrier() -> None:
    launch_kernel("arrive_after_copy", (1,), 32, values := np.arange(32, dtype="i4"))
    assert_array_equal(values, np.arange(32)[::-1])


def test_elect() -> None:
    launch_kernel("elect_in_halves", (1,), 32, out := np.zeros((2, 32), "i4"))
    assert_array_equal(out, [np.arange(32) // 16 * 16, np.arange(32) % 16 == 0])


# Tensor maps and bulk copies


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, ""),
        ({"address": 8}, "globalAddress"),
        ({"rank": 0}, "tensorRank 0"),
        ({"rank": 6}, "tensorRank 6"),
        ({"type": 99}, "tensorDataType 99"),
        ({"sizes": (0, 9)}, "globalDim[0]"),
        ({"stride": 200}, "globalStrides[0] = 200"),
        ({"stride": 2**40}, "globalStrides[0]"),
        ({"box": (64, 257)}, "boxDim[1] = 257"),
        ({"box": (4, 8)}, "not a multiple of 16"),
        ({"box": (72, 8)}, "swizzle span of 128"),
        ({"swizzle": 2}, "swizzle span of 64"),
        ({"steps": (1, 9)}, "elementStrides[1]"),
        ({"fill": 1}, "oobFill"),
    ],
)
def test_tensor_map_arguments(changes: dict[str, Any], message: str, capfd: pytest.CaptureFixture[str]) -> None:
    """Call cuTensorMapEncodeTiled through dlsym; the other tests reach it through cuGetProcAddress."""
    valid = {"type": 1, "rank": 2, "address": 4096, "sizes": (100, 9), "stride": 208, "box": (64, 256)}
    a: dict[str, Any] = valid | {"steps": (1, 8), "swizzle": 3, "fill": 0} | changes
    status = libcuda.cuTensorMapEncodeTiled(
        *(ctypes.create_string_buffer(128), a["type"], a["rank"], ctypes.c_void_p(a["address"])),
        *(struct.pack("2Q", *a["sizes"]), struct.pack("Q", a["stride"])),
        *(struct.pack("2I", *a["box"]), struct.pack("2I", *a["steps"]), 0, a["swizzle"], 0, a["fill"]),
    )
    assert status == (1 if message else 0) and message in capfd.readouterr().err


def test_parameter_offsets_match_ptxas(capfd: pytest.CaptureFixture[str]) -> None:
    source = """struct alignas(64) Wide { int words[32]; };
        extern "C" __global__ void k(Wide wide, int *out) { *out = wide.words[1]; }"""
    cubin, ptx = compile_source(source, cubin=True), compile_source(source)
    records = cubin.split(b"\x04\x17\x0c\x00")[1:]  # the header of each EIATTR_KPARAM_INFO
    expected = dict(struct.unpack_from("<HH", record, 4) for record in records)
    _, function = driver.cuModuleGetFunction(driver.cuModuleLoadData(ptx)[1], b"k")
    assert {i: driver.cuFuncGetParamInfo(function, i)[1] for i in range(2)} == expected == {0: 48, 1: 176}
    for padding, has_warning in ((TENSOR_MAP_OFFSET, False), (0, True)):
        wide, out = np.void(bytes(padding) + np.arange(7, 39, dtype="i4").tobytes()), np.zeros(1, "i4")
        launch_with_arrays("k", (1,), (1,), wide, out, module=cuda.module_from_buffer(ptx))
        assert (out[0], "cuFuncGetParamInfo" in capfd.readouterr().err) == (8, has_warning)


def load_box(
    tensor_map: bytes, origin: tuple[int, ...], size: int, offset: int = 0, tx_bytes: int = 0, in_global: bool = False
) -> Array:
    image, global_map = np.zeros(size, "u1"), cuda.to_device(tensor_map) if in_global else np.uint64(0)
    arguments = global_map, image, len(origin), pack_coordinates(origin), offset, size, tx_bytes or size
    launch_kernel("load_tensor", (1,), 32, bytes(128) if in_global else tensor_map, *arguments, shared=offset + size)
    return image


def select_box(padded: Array, origin: tuple[int, ...], box: tuple[int, ...], padding: int) -> Array:
    return padded[
        tuple(slice(padding + start, padding + start + size) for start, size in zip(origin, box, strict=True))
    ]


BOXES = [  # dtype, tensor shape, box, origin
    ("u1", (100,), (128,), (16,)),
    ("u2", (20, 70), (16, 64), (8, 24)),
    ("u2", (20, 70), (24, 32), (1, 48)),
    ("f4", (3, 5, 13), (2, 4, 8), (2, 3, 8)),
    ("f8", (2, 3, 4, 6), (2, 2, 4, 4), (0, 1, 1, 4)),
    ("i4", (2, 2, 3, 4, 30), (2, 1, 2, 3, 32), (1, 1, 0, 2, 0)),
]


def create_tensor(dtype: str, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Return storage whose rows are multiples of 16 bytes, and the view of it that has `shape`."""
    storage = rng.integers(1, 256, (*shape[:-1], -(-shape[-1] // 16) * 16)).astype(dtype)
    return storage, storage[..., : shape[-1]]


@pytest.mark.parametrize(("dtype", "shape", "box", "origin"), BOXES)
@pytest.mark.parametrize("is_swizzled", [False, True])
def test_tensor_load(dtype: str, shape: Any, box: Any, origin: Any, is_swizzled: bool) -> None:
    storage, tensor = create_tensor(dtype, shape)
    span, memory = box[-1] * tensor.itemsize if is_swizzled else 16, cuda.to_device(storage)
    tensor_map, negative = (
        encode_tensor_map(memory, tensor, box, span),
        (*[-1] * (len(box) - 1), -16 // tensor.itemsize),
    )
    padding = 128 if len(box) <= 2 else 2
    padded = np.pad(tensor, [(padding, padding)] * (len(box) - 1) + [(128, 128)])
    for start, offset, in_global in ((origin, 0, False), (negative, 0, True), (origin, 384, False)):
        expected = select_box(padded, (*start[:-1], start[-1] + 128 - padding), box, padding)
        actual = load_box(tensor_map, start, expected.nbytes, offset, in_global=in_global)
        assert_array_equal(actual, apply_swizzle(expected, span, offset // 128))


@pytest.mark.parametrize(("dtype", "shape", "box", "origin"), BOXES)
@pytest.mark.parametrize("is_swizzled", [False, True])
def test_tensor_store_is_clipped(dtype: str, shape: Any, box: Any, origin: Any, is_swizzled: bool) -> None:
    storage, tensor = create_tensor(dtype, shape)
    span, memory = box[-1] * tensor.itemsize if is_swizzled else 16, cuda.to_device(storage)
    values = rng.integers(1, 256, box).astype(dtype)
    arguments = apply_swizzle(values, span), len(box), pack_coordinates(origin), values.nbytes
    launch_kernel("store_tensor", (1,), 32, encode_tensor_map(memory, tensor, box, span), *arguments, shared=4096)
    clipped = select_box(tensor, origin, box, 0)
    clipped[...] = values[tuple(map(slice, clipped.shape))]
    assert_array_equal(cuda.from_device_like(memory, storage), storage)


def test_tensor_load_with_element_strides_and_nan_fill() -> None:
    tensor = rng.random((9, 8), "f4")
    tensor_map = encode_tensor_map(memory := cuda.to_device(tensor), tensor, (10, 12), steps=(3, 1), fill=1)
    actual = load_box(tensor_map, (1, 0), 4 * 48).view("f4").reshape(4, 12)
    assert_array_equal(actual, np.pad(tensor[1::3], ((0, 1), (0, 4)), constant_values=np.nan))
    memory.free()


def test_narrow_swizzled_rows_are_padded() -> None:
    tensor = rng.integers(0, 99, (8, 16), "i4")
    tensor_map = encode_tensor_map(memory := cuda.to_device(tensor), tensor, (8, 16), 128)
    actual = apply_swizzle(load_box(tensor_map, (0, 0), 1024, tx_bytes=512), 128).view("i4").reshape(8, 32)
    assert_array_equal(actual, np.pad(tensor, ((0, 0), (0, 16)), constant_values=POISON))
    memory.free()


@pytest.mark.parametrize(
    ("defect", "poison_row"),
    [(Defect.NONE, None), (Defect.NO_RETRY, 1), (Defect.NO_STORE_COMMIT, 0), (Defect.NO_STORE_WAIT, 0),
     (Defect.EARLY_STORE, 0)],
)  # fmt: skip
def test_bulk_copy(defect: Defect, poison_row: int | None) -> None:
    rows, out = rng.integers(0, 99, (2, 32), "i4"), np.zeros((2, 32), "i4")
    launch_kernel("copy_rows", (1,), 1, rows, out, defect)
    assert_array_equal(out, np.where(np.arange(2)[:, None] == poison_row, POISON, rows))


def test_bulk_stores_complete_at_their_wait() -> None:
    launch_kernel("observe_stores", (1,), 1, np.zeros(8, "i4"), out := np.full(6, -1, "i4"))
    assert out.tolist() == [0, 0, 7, 0, 7, 7]


# wgmma

NUMPY_TYPES = {
    "f16": F16, "bf16": BF16, "tf32": "f4", "f32": "f4",
    "e4m3": E4M3, "e5m2": E5M2, "s8": "i1", "u8": "u1", "s32": "i4",
}  # fmt: skip
IMAGE_BYTES = 40960  # for each operand


def lay_out_operand(matrix: Array, span: int, is_mn_major: bool, start: int) -> tuple[Array, int]:
    """Return a shared image and a descriptor for `matrix`[row, k], with its first atom at byte `start`.

    An atom is 8 lines of `span` bytes. Atoms are 1024 bytes apart along K and 2048 along the rows.
    """
    data = np.ascontiguousarray(matrix.T if is_mn_major else matrix).view("u1")
    atoms = data.reshape(len(data) // 8, 8, -1)
    row_stride, k_stride = (2048, 1024) if len(matrix) <= 128 else (1024, 512)
    if is_mn_major and len(matrix) > 128:
        row_stride, k_stride = 16 * span, 8 * span
    image = np.full(IMAGE_BYTES - start, 0xFF, "u1")
    for line_group, column in itertools.product(range(len(atoms)), range(0, data.shape[1], span)):
        row_index, k_index = (column // span, line_group) if is_mn_major else (line_group, column // span)
        offset, atom = row_index * row_stride + k_index * k_stride, atoms[line_group, :, column : column + span]
        image[offset : offset + 8 * span].reshape(8, span)[:, : atom.shape[1]] = atom
    leading, stride = (row_stride, k_stride) if is_mn_major and span > 16 else (k_stride, row_stride)
    mode = {16: 0, 128: 1, 64: 2, 32: 3}[span]
    descriptor = start >> 4 | leading >> 4 << 16 | stride >> 4 << 32 | start >> 7 << 49 | mode << 62
    return np.concatenate([np.zeros(start, "u1"), apply_swizzle(image, span)]), descriptor


def distribute_accumulators(matrix: Array) -> Array:
    """Return the accumulator registers that hold `matrix`, for each of the 128 threads."""
    warps = matrix.reshape(4, 16, -1)
    return np.vstack([distribute_fragment(w, (32, 1), (2, 16), (2, 8), (w.shape[1] // 8, 128)) for w in warps]).view(
        "i4"
    )


def distribute_a(matrix: Array) -> Array:
    per_register = 4 // matrix.itemsize
    warps = matrix.reshape(4, 16, -1)
    return np.vstack(
        [
            distribute_fragment(w, (16 * per_register, 1), (per_register, 16), (2, 8), (2, 64 * per_register))
            for w in warps
        ]
    ).view("i4")


def compile_product(form: str, register_count: int, a_in_registers: bool, immediates: str) -> Any:
    d = ", ".join(f"%{i}" for i in range(register_count))
    a_descriptor, b_descriptor, scale_d, *a = (f"%{register_count + i}" for i in range(7))
    a_operand = f"{{{', '.join(a)}}}" if a_in_registers else a_descriptor
    outputs = ", ".join(f'"+r"(d[{i}])' for i in range(register_count))
    source = f"""extern "C" __global__ void k(int4 *image, int *a, int *d, long a_bits, long b_bits, int scale_d) {{
        extern __shared__ __align__(1024) int4 s[];
        for (int i = threadIdx.x; i < {2 * IMAGE_BYTES // 16}; i += 128) s[i] = image[i];
        asm volatile("fence.proxy.async;" ::: "memory");
        __syncthreads();
        long base = __cvta_generic_to_shared(s) >> 4;
        a += 4 * threadIdx.x, d += {register_count} * threadIdx.x;
        asm volatile("{{ .reg .pred p; setp.ne.b32 p, {scale_d}, 0; wgmma.fence.sync.aligned;"
            "{PRODUCT}.{form} {{{d}}}, {a_operand}, {b_descriptor}, p{immediates};"
            "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; }}" : {outputs}
            : "l"(a_bits + base), "l"(b_bits + base + {IMAGE_BYTES // 16}), "r"(scale_d),
              "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]) : "memory"); }}"""
    compile_source(source, cubin=True, target_suffix="a")  # ptxas accepts the form
    function = cuda.module_from_buffer(compile_source(source, target_suffix="a")).get_function("k")
    function.set_attribute(cuda.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, 2 * IMAGE_BYTES)
    return function


@pytest.mark.parametrize(
    ("n", "types", "a_layout", "b_layout", "scales"),
    [
        (8, "f32.f16.f16", "k", "k", (1, 1)),
        (256, "f32.bf16.bf16", "k", "mn", (1, -1)),
        (72, "f32.f16.f16", "mn", "k", (-1, -1)),
        (128, "f32.bf16.bf16", "mn", "mn", (-1, 1)),
        (40, "f32.bf16.bf16", "registers", "mn", (-1, 1)),
        (24, "f16.f16.f16", "registers", "k", (1, 1)),
        (16, "f32.tf32.tf32", "registers", "k", (1, 1)),
        (256, "f32.e4m3.e5m2", "k", "k", (1, -1)),
        (32, "f16.e5m2.e4m3", "registers", "k", (1, 1)),
        (48, "s32.s8.u8", "k", "k", (1, 1)),
        (24, "s32.u8.s8.satfinite", "registers", "k", (1, 1)),
    ],
)
def test_wgmma_layouts(n: int, types: str, a_layout: str, b_layout: str, scales: tuple[int, int]) -> None:
    d_type, a_type, b_type = (np.dtype(NUMPY_TYPES[name]) for name in types.split(".")[:3])
    k, is_integer = 32 // a_type.itemsize, d_type == "i4"
    a, b = (
        rng.integers(*((-128, 128) if is_integer else (-5, 6)), (row_count, k)).astype(dtype)
        for row_count, dtype in ((64, a_type), (n, b_type))
    )
    c = rng.integers(-9, 10, (64, n)) + (2**31 - 10) * is_integer  # half of the integer sums overflow
    transposes = [int(layout == "mn") for layout in (a_layout, b_layout) if layout != "registers"]
    immediates = "".join(f", {x}" for x in [*(() if is_integer else scales), *(transposes if k == 16 else ())])
    function = compile_product(f"m64n{n}k{k}.{types}", n * d_type.itemsize // 8, a_layout == "registers", immediates)
    for a_span, b_span, scale_d, start in zip(
        SWIZZLE_SPANS * 2, SWIZZLE_SPANS + SWIZZLE_SPANS[::-1], (1, 0, 1, 1) * 2, [0] * 4 + [384] * 4, strict=True
    ):
        a_image, a_descriptor = lay_out_operand(a, a_span, a_layout == "mn", start)
        b_image, b_descriptor = lay_out_operand(b, b_span, b_layout == "mn", start)
        d = distribute_accumulators(c.astype(d_type))
        buffers = cuda.In(np.concatenate([a_image, b_image])), cuda.In(distribute_a(a)), cuda.InOut(d)
        values = np.uint64(a_descriptor), np.uint64(b_descriptor), i32(scale_d)
        function(*buffers, *values, block=(128, 1, 1), shared=2 * IMAGE_BYTES)
        exact = math.prod(scales) * a.astype("i8") @ b.astype("i8").T + scale_d * c
        expected = (np.minimum(exact, 2**31 - 1) if "satfinite" in types else exact).astype(d_type)
        assert_array_equal(d.view(d_type), distribute_accumulators(expected).view(d_type), f"{a_span=} {b_span=}")


def multiply_pipelined(name: str, m: int, n: int, k: int, defect: Defect) -> tuple[Array, Array]:
    """Run the matmul kernel `name`, and return the actual and the expected product."""
    a, b, c = rng.random((m, k)).astype(F16), rng.random((n, k)).astype(F16), np.zeros((m, n), "f4")
    buffers = [cuda.to_device(x) for x in (a, b)]
    maps = [encode_tensor_map(buffer, x, (64, 64), 128) for buffer, x in zip(buffers, (a, b), strict=True)]
    launch_kernel(name, (n // 64, m // 64), 256, *maps, c, n, k, defect)
    return c, a.astype("f8") @ b.astype("f8").T


@pytest.mark.parametrize(
    ("name", "size", "k"),
    [("multiply_in_registers", 512, 512), ("multiply_in_registers", 64, 328), ("multiply_in_local_memory", 128, 200)],
)
def test_pipelined_wgmma(name: str, size: int, k: int) -> None:
    assert_allclose(*multiply_pipelined(name, size, size, k, Defect.NONE), rtol=1e-5)


@pytest.mark.parametrize(
    ("defect", "k"),
    [(Defect.NO_MBARRIER_WAIT, 128), (Defect.WRONG_PARITY, 128), (Defect.TOO_FEW_BYTES, 128),
     (Defect.EARLY_RELEASE, 256), (Defect.NO_WGMMA_COMMIT, 256), (Defect.NO_WGMMA_WAIT, 256)],
)  # fmt: skip
def test_missing_synchronization_gives_nan(defect: Defect, k: int) -> None:
    assert np.isnan(multiply_pipelined("multiply_in_registers", 64, 64, k, defect)[0]).all()


def test_wrong_swizzle_gives_wrong_product() -> None:
    actual, expected = multiply_pipelined("multiply_in_registers", 64, 64, 128, Defect.WRONG_SWIZZLE)
    assert np.isclose(actual, expected, rtol=1e-5).mean() < 0.2


# Clusters


def list_cluster_records(grid: tuple[int, int], cluster: tuple[int, int]) -> list[list[int]]:
    records, (width, height) = [], cluster
    for y, x in itertools.product(range(grid[1]), range(grid[0])):
        rank = y % height * width + x % width
        next_rank = (rank + 1) % (width * height)
        next_block = (y - y % height + next_rank // width) * grid[0] + x - x % width + next_rank % width
        records.append(
            [rank, width * height, x // width, y % height, grid[0] // width, next_block, next_rank, next_block]
        )
    return records


def test_cluster_dims_attribute() -> None:
    launch_kernel("record_fixed_cluster", (6, 2), 40, out := np.zeros((12, 8), "i4"))
    assert out.tolist() == list_cluster_records((6, 2), (2, 1))
    with pytest.raises(cuda.Error, match=r"(?i)cluster"):
        launch_kernel("record_fixed_cluster", (3,), 40, out)


@pytest.mark.parametrize(("cluster", "status"), [((1, 1), 0), ((2, 4), 0), ((4, 4), 912), ((3, 1), 912)])
def test_cluster_launch_attribute(cluster: tuple[int, int], status: int) -> None:
    _, module = driver.cuModuleLoadData(compile_kernels())
    _, function = driver.cuModuleGetFunction(module, b"record_any_cluster")
    attribute, config, out = driver.CUlaunchAttribute(), driver.CUlaunchConfig(), cuda.mem_alloc(16 * 32)
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    attribute.value.clusterDim.x, attribute.value.clusterDim.y, attribute.value.clusterDim.z = *cluster, 1
    config.gridDimX, config.gridDimY, config.gridDimZ = 4, 4, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = 64, 1, 1
    config.attrs, config.numAttrs = [attribute], 1
    assert driver.cuLaunchKernelEx(config, function, ((int(out),), (ctypes.c_void_p,)), 0) == (status,)
    assert status or cuda.from_device(out, (16, 8), "i4").tolist() == list_cluster_records((4, 4), cluster)


@pytest.mark.parametrize("defect", [Defect.NONE, Defect.EARLY_RELEASE])
def test_multicast(defect: Defect) -> None:
    rows, out = rng.integers(0, 99, (5, 64), "i4"), np.zeros((2, 5, 64), "i4")
    launch_kernel("multicast_rows", (2,), 64, rows, out, 5, defect)
    assert (out == POISON).any() if defect else (out == rows).all()


def test_copy_between_blocks() -> None:
    launch_kernel("exchange_rows", (4,), 32, values := np.arange(128, dtype="i4"))
    assert_array_equal(values, np.arange(128) ^ 32)


# Faults and statistics

PRELUDE = """
import ctypes, os, struct, sys, numpy as np, pycuda.driver as cuda
lib = ctypes.CDLL("libcuda.so.1")
cuda.init()
context = cuda.Device(0).make_context()
module, tensor = cuda.module_from_buffer(sys.stdin.buffer.read()), cuda.mem_alloc(512)
tensor_map = ctypes.create_string_buffer(256)
shape = struct.pack("2Q", 8, 16), struct.pack("Q", 32), struct.pack("2I", 4, 4), struct.pack("2I", 1, 1)
lib.cuTensorMapEncodeTiled(tensor_map, 7, 2, ctypes.c_void_p(int(tensor)), *shape, 0, 0, 0, 0)
x = cuda.to_device(tensor_map.raw)
def launch_kernel(name, thread_count, n):
    module.get_function(name)(x, np.int32(n), grid=(2, 1), block=(thread_count, 1, 1), shared=8192)
"""


@pytest.mark.parametrize(
    ("kernel", "thread_count", "n", "code", "message"),
    [
        ("wait_for_arrivals", 64, 64, 0, ""),
        ("wait_for_arrivals", 64, 65, 702, "1 of 65 arrivals pending"),
        ("wait_for_arrivals", 64, 0, 715, "mbarrier.init with count 0"),
        ("arrive_with_count", 1, 2, 715, "pending count is 1"),
        ("use_invalidated", 1, 0, 715, "invalidated"),
        ("load_with_size", 1, 48, 702, "64 bytes expected, 48 bytes issued"),
        ("load_with_size", 1, 80, 702, "64 bytes expected, 80 bytes issued"),
        ("load_with_size", 1, 56, 715, "not a multiple of 16"),
        ("load_with_size", 1, 272, 700, "272-byte global read"),
        ("load_to_offset", 1, 64, 716, "multiple of 128"),
        ("load_to_offset", 1, 8192, 700, "shared write"),
        ("load_from_column", 1, 1, 715, "coordinate 0 is 1"),
        ("load_with_rank", 1, 3, 715, "tensor map of rank 2"),
        ("load_with_map_offset", 1, 16, 716, "multiple of 64"),
        ("load_with_map_offset", 1, 128, 715, "not from cuTensorMapEncodeTiled"),
        ("load_with_local_map", 1, 0, 700, "__grid_constant__"),
        ("store_to_row", 1, -1, 715, "negative"),
        ("multiply_at_offset", 128, 1024, 700, "shared read"),
        ("multiply_at_offset", 96, 0, 715, "warpgroup of 128 threads"),
        ("multiply_without_fence", 128, 0, 715, "wgmma.fence"),
        ("multiply_divergent", 128, 16, 715, "differs from lane 0's"),
        ("multiply_divergent", 128, 64, 715, "differ from its warpgroup's"),
        ("reallocate_registers", 384, 24, 0, ""),
        ("reallocate_registers", 384, 32, 702, "setmaxnreg.inc from 168"),
        ("reallocate_registers", 384, 40, 715, "from 168 to 40"),
        ("read_exited_block", 1, 1, 700, "has exited"),
        ("read_exited_block", 1, 2, 715, "block rank 2 in a cluster of 2"),
        ("arrive_remote_as_local", 1, 0, 700, "needs .shared::cluster"),
    ],
)
def test_faults(kernel: str, thread_count: int, n: int, code: int, message: str) -> None:
    script = f"launch_kernel('{kernel}', {thread_count}, {n}); print(lib.cuCtxSynchronize())"
    output, errors = run_in_new_process(script, prelude=PRELUDE, ptx=compile_kernels())
    assert output == str(code), errors
    assert (message in errors and f"kernel {kernel}," in errors) if code else not errors


def test_hopper_stats(tmp_path: Path) -> None:
    script = "launch_kernel('load_to_offset', 1, 0); launch_kernel('store_to_row', 1, 0)\n"
    script += "launch_kernel('multiply_at_offset', 256, 0); context.synchronize()"
    run_in_new_process(script, f"--stats={tmp_path / 'stats'}", prelude=PRELUDE, ptx=compile_kernels())
    load, store, product = map(json.loads, (tmp_path / "stats").read_text().splitlines())
    assert (load["bulk_load_bytes"], store["bulk_store_bytes"], product["wgmma"]) == (128, 128, 4)
