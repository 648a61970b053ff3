"""Each spec in `examples/` matches an independent NumPy implementation."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import log_softmax, softmax

from kernelpost_schemas.request import Fill, Random
from kernelpost_schemas.tensors.generate import generate_tensor
from tests.support.specs import EXAMPLES, check_spec, evaluate_spec, get_errors


def compute_layer_norm(X, residual, gain, bias):
    x = X + residual
    return [(x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * gain + bias]


def compute_attention(Q, K, V):
    scores = np.einsum("hid,hjd->hij", Q, K) / np.sqrt(Q.shape[-1])
    return [softmax(np.where(np.tri(Q.shape[1], dtype=bool), scores, -np.inf), axis=-1) @ V]


def compute_rope(X):
    real, imaginary = np.split(X, 2, axis=1)
    angles = np.outer(np.arange(len(X)), np.geomspace(1, 1e-4, real.shape[1], endpoint=False))
    rotated = (real + 1j * imaginary) * np.exp(1j * angles)
    return [np.hstack([rotated.real, rotated.imag])]


def compute_cross_entropy(logits, labels):
    label_log_probabilities = np.take_along_axis(log_softmax(logits, axis=1), labels.astype(int)[:, None], axis=1)
    return [-label_log_probabilities.mean(), (logits.argmax(1) == labels).sum()]


def compute_convolution(X, K):
    windows = sliding_window_view(np.pad(X, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
    return [np.einsum("bcyxuv,fcuv->bfyx", windows, K)]


def compute_pooling(X):
    windows = sliding_window_view(X, (2, 2), (1, 2))[:, ::2, ::2]
    return [windows.max((3, 4)), windows.mean((3, 4))]


def compute_stencil(U):
    result = U.copy()
    result[1:-1, 1:-1] += 0.2 * (np.diff(U, 2, axis=0)[:, 1:-1] + np.diff(U, 2, axis=1)[1:-1])
    return [result]


def compute_adam_step(step, W, G, M, V):
    m, v = M + 0.1 * (G - M), V + 0.001 * (G**2 - V)
    return [W - 1e-3 * (m / (1 - 0.9**step)) / (np.sqrt(v / (1 - 0.999**step)) + 1e-8), m, v]


NUMPY_IMPLEMENTATIONS = {
    "07-softmax": lambda X: [softmax(X, axis=1)],
    "08-layer-norm": compute_layer_norm,
    "09-matmul": lambda A, B, bias: [np.maximum(A @ B + bias, 0)],
    "10-attention": compute_attention,
    "11-rope": compute_rope,
    "12-cross-entropy": compute_cross_entropy,
    "13-quantized-matmul": lambda A, W, row_scale, column_scale: [A @ W.T * np.outer(row_scale, column_scale)],
    "14-convolution": compute_convolution,
    "15-pooling": compute_pooling,
    "16-stencil": compute_stencil,
    "18-adam": compute_adam_step,
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_example_matches_numpy(name):
    case = EXAMPLES[name]
    spec, sizes, inputs = case["spec"], case.get("sizes"), dict(case["inputs"])
    if "expect_error" in case:
        assert [diagnostic.code for diagnostic in get_errors(spec)] == [case["expect_error"]]
        return
    program = check_spec(spec, "float32", sizes)
    for tensor in program.inputs:
        if isinstance(description := inputs[tensor.name], dict):
            generator = Fill(**description) if "fill" in description else Random(**description)
            shape = program.evaluate_shape(tensor)
            inputs[tensor.name] = generate_tensor(tensor.name, generator, tensor.dtype, shape).array
    outputs = evaluate_spec(spec, inputs, "float32", sizes)
    if "expect" in case:
        assert {name: array.tolist() for name, array in outputs.items()} == case["expect"]
        return
    expected_outputs = NUMPY_IMPLEMENTATIONS[name](
        **{name: np.asarray(values, float) for name, values in inputs.items()}
    )
    for actual, expected in zip(outputs.values(), expected_outputs, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-3 if actual.dtype == np.float16 else 1e-5, atol=2e-5)
