"""A hint's replacement has the value that the user's text has in NumPy, SciPy, `math` or PyTorch.

The tests that run PyTorch itself are skipped without it. `PYTORCH_MEANINGS` covers its names either way.
"""

import contextlib
import copy
import inspect
import itertools
import math
import re
import warnings

import numpy as np
import pytest
import scipy.special

from kernelpost_compiler.frontend.library_calls import RULES
from kernelpost_schemas.diagnostics import DiagnosedError
from tests.support.specs import check_spec, evaluate_spec, get_errors

RNG = np.random.default_rng(0)
ARRAYS = {
    "X": RNG.standard_normal((3, 3, 3)),
    "M": RNG.standard_normal((3, 3)),
    "v": np.array([0.5, -2.5, np.nan, 1.5, np.inf, np.nan]),
    "w": np.array([np.nan, 1.0, 2.0, -0.25, 3.0, np.nan]),
    "u": np.array([0.25, -3.0, 2.0]),
    "K": np.array([2, -1, 0]),
    "s": np.array(0.75),
}
HEADER = "X: f64[a, a, a]; M: f64[a, a]; v: f64[b]; w: f64[b]; u: f64[a]; K: i64[a]; s: f64\n"
ARGUMENT_LISTS = """
    X; M; v; K; s; u - 1; v, w; M, M; M, u; u, u; X, X; X, M; s, M; K, K * K + 1; u + 1, u - 1; M, K; u, K; M > 0, M, u
    M, 0; M, 1; X, -1; X, None; X, (); X, (0, 2); M, (1, 0); X, (2, 0, 1); X, (9, 3); M, 0, 1; M, 1, 0; X, 0, 1
    X, -1, 0; X, 1, 2, 0; X, 9, 3; v, -1, 1; M, None, 1; M, 1, True; M, K, 0; M, 0, K
    X, axis=1; X, axis=(0, 1), keepdims=True; X, dim=0; X, dim=1, keepdim=True; X, dims=(1, 2, 0); X, axis=None
    v, min=0; v, max=1; v, a_min=0, a_max=1; M, ddof=1; M, M, alpha=2; M, order="F"; M, approximate="tanh"
    [M, M]; [M, M], 1; (M, M), dim=-1; [M, u], axis=None; *[v, w]
    M, float; M, int; M, "i8"; M, "float"; M, "f2"; M, np.half; M, np.float32; M * M, np.uint; M, np.int64; M, "cpu"
    M, torch.float; M, torch.int; M, torch.int64
"""
UNTRANSLATED_NAMES = ("select", "gather", "sort", "nanmax", "remainder", "layer_norm", "rms_norm", "type", "div")
NAMES = sorted({*(rule.name for rule in RULES), *UNTRANSLATED_NAMES})


def get_hint(text):
    """Return the hint of the first error in `text`, which follows the header."""
    return get_errors(HEADER + text)[0].hint


def apply_replacement(spec):
    """Return `spec` with its first error's replacement applied, or None if it is valid or no replacement is offered."""
    try:
        check_spec(spec)
    except DiagnosedError as failure:
        diagnostic = failure.diagnostics[0]
        if match := re.search("(?:write|did you mean) `(.*?)`", diagnostic.hint or ""):
            lines = spec.splitlines()
            line = lines[diagnostic.line - 1]
            lines[diagnostic.line - 1] = line[: diagnostic.column - 1] + match[1] + line[diagnostic.end_column - 1 :]
            return "\n".join(lines)
    return None


def evaluate_replacement(expression):
    """Return the value of `expression` after following its hints, or None if they do not lead to a valid spec."""
    spec = original = f"{HEADER}Y = {expression}\nreturn Y"
    while replaced := apply_replacement(spec):
        spec = replaced
    with contextlib.suppress(DiagnosedError):
        return None if spec == original else evaluate_spec(spec, ARRAYS)["Y"]
    return None


def evaluate_in_python(expression, namespace):
    """Return the value of `expression` as an array, or None if the library rejects the call."""
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(Exception):
        result = eval(expression, {name: copy_array(value) for name, value in namespace.items() if name in expression})
        result = result[0] if isinstance(result, tuple) else result  # PyTorch's (values, indices)
        return result.double().numpy() if hasattr(result, "numpy") else np.asarray(result, np.float64)
    return None


def copy_array(value):
    """Copy `value` if it is an array, since a positional `out` or `inplace` argument would overwrite it."""
    return copy.deepcopy(value) if hasattr(value, "shape") and not inspect.ismodule(value) else value


def assert_same_value(actual, expected, expression):
    assert actual.shape == expected.shape, expression
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=2e-6, atol=1e-9, err_msg=expression)


def check_all_calls(modules, namespace):
    """Compare every replacement for a function of `modules` or a method. Return the names that had one."""
    translated_names = set()
    argument_lists = [arguments.strip() for arguments in ARGUMENT_LISTS.strip().replace("\n", ";").split(";")]
    for name, arguments in itertools.product(NAMES, argument_lists):
        receiver, _, other_arguments = arguments.partition(", ")
        calls = [(f"{module}.{name}({arguments})",) * 2 for module in modules]
        calls += [(f"{name}({arguments})", f"{module}.{name}({arguments})") for module in modules[:1]]
        calls += [(f"({receiver}).{name}({other_arguments})",) * 2]
        for written, meaning in calls:
            expected = evaluate_in_python(meaning, namespace)
            actual = None if expected is None or has_undefined_result(meaning) else evaluate_replacement(written)
            if actual is not None:
                assert_same_value(actual, expected, written)
                translated_names.add(name)
    return translated_names


def has_undefined_result(call):
    """Return whether `call` is a cast of floats that may be outside the integer type, which NumPy leaves open."""
    return re.match(r"np\.int\d+\(v|np\.uint\d+\([^K]|\(v\)\.(short|int|long)", call) is not None


PYTORCH_MEANINGS = {
    "torch.transpose(M, 0, 1)": "M.T",
    "torch.transpose(X, -1, 1)": "X.swapaxes(1, 2)",
    "X.transpose(0, 1)": "X.swapaxes(0, 1)",
    "X.permute(2, 0, 1)": "X.transpose(2, 0, 1)",
    "M.t()": "M.T",
    "X.view(9, 3)": "X.reshape(9, 3)",
    "M.view(torch.int64)": "M.view(np.int64)",
    "torch.cat([M, M], dim=1)": "np.hstack([M, M])",
    "torch.mm(M, M).sub(u).mul(u)": "(M @ M - u) * u",
    "torch.bmm(X, X)": "X @ X",
    "v.clamp(max=1)": "np.minimum(v, 1)",
    "v.rsqrt()": "1 / np.sqrt(v)",
    "F.relu(v) + v.sigmoid()": "np.maximum(v, 0) + 1 / (1 + np.exp(-v))",
    "F.gelu(M)": "M * scipy.special.ndtr(M)",
    "F.silu(M) + F.softplus(M)": "M / (1 + np.exp(-M)) + np.log1p(np.exp(M))",
    "F.softmax(M, dim=0)": "np.exp(M) / np.exp(M).sum(0)",
    "M.to(torch.half).double()": "M.astype('f2')",
    "M.half().float()": "M.astype('f2')",
    "(K * 200).bfloat16()": "K * 200",
    "(M * 9).short() + (M * 5).int() + (M * 3).long() + u.bool()": "np.trunc([M * 9, M * 5, M * 3]).sum(0) + 1",
}
OTHER_MEANINGS = {
    "ln(M)": "np.log(M)",
    "avg(M, 0)": "M.mean(0)",
    "swish(M)": "M / (1 + np.exp(-M))",
    "cast(M, float32)": "M.astype('f4')",
    "if_then_else(M > 0, M, u) * 2": "np.where(M > 0, M, u) * 2",
}
NUMPY_NAMESPACE = ARRAYS | {"np": np, "scipy": scipy, "math": math}


def test_every_rule_has_the_value_of_the_library_call():
    tested_names = check_all_calls(["np", "np.linalg", "scipy.special", "math"], NUMPY_NAMESPACE)
    tested_names.update(re.findall(r"(\w+)\(", " ".join([*PYTORCH_MEANINGS, *OTHER_MEANINGS])))
    assert {rule.name for rule in RULES} - tested_names == set()


@pytest.mark.parametrize(("expression", "meaning"), (PYTORCH_MEANINGS | OTHER_MEANINGS).items())
def test_replacements_of_calls_that_numpy_lacks(expression, meaning):
    assert_same_value(evaluate_replacement(expression), evaluate_in_python(meaning, NUMPY_NAMESPACE), expression)


def test_replacements_have_the_value_of_pytorch_itself():
    torch = pytest.importorskip("torch")
    namespace = {name: torch.tensor(array) for name, array in ARRAYS.items()}
    namespace |= {"torch": torch, "F": torch.nn.functional}
    for expression, meaning in PYTORCH_MEANINGS.items():
        expected = evaluate_in_python(meaning, NUMPY_NAMESPACE)
        assert_same_value(evaluate_in_python(expression, namespace), expected, expression)
    assert len(check_all_calls(["torch", "F", "torch.linalg"], namespace)) > 90


@pytest.mark.parametrize(
    "context", ["2 / {}", "{} ** 2", "-{}", "{}[0]", "{}.T", "u - {}", "1 < {}", "M @ {}", "exp({})", "np.square({})"]
)
@pytest.mark.parametrize("call", ["np.dot(M, M)", "np.subtract(M, u)", "np.square(M - 1)", "np.outer(u, u + 1)"])
def test_a_replacement_keeps_its_value_inside_a_larger_expression(context, call):
    expression = context.format(call)
    expected = evaluate_in_python(expression, NUMPY_NAMESPACE | {"exp": np.exp})
    assert_same_value(evaluate_replacement(expression), expected, expression)


@pytest.mark.parametrize(
    "text",
    [
        "Y = M.transpose(0, 1)",  # the identity in NumPy
        "Y = M.max(1)[0]",  # all the maxima in PyTorch
        "Y = M.std()",
        "Y = torch.var(M)",
        "Y = var(M, dim=0)",
        "Y = torch.max(M, 1)",
        "Y = torch.sign(v)",
        "Y = M.where(M > 0, u)",
        "Y = F.softmax(X)",
        "Y = F.layer_norm(M, (3,))",
        "Y = torch.gather(M, 0, K)",
        "Y = np.add.outer(u, u)",
        "Y = np.linalg.norm(K)",
        "Y = tf.round(v)",
        "Y = sort(u)",
        "Y = sinc(u)",
        "Y = logit(u)",
        "Y = selu(u)",
        "Y = cumprod(u)",
        "Y = argsort(u)",
        "Y[i] = u[i]; Y.tensorize(i)",
        "pi = 3; Y = u * np.pi",
        "inf = 3; Y = u * infinity",
        "Y = u * 2\u00b3",
        "Y = \u221au",
        "Y = u * \u00bd",
        "Y = 2 * (s + 1)[0]",
        "Y = K * 2 < uint64(K)",
        "Y[i] = u[i / 2] + u[i]",
        "Z: 'i8'[a]; Y = Z",
        f"Y = np.exp(u{' + u' * 40})",
        f"Y: i32[a] = u{' + u' * 40}",
    ],
)
def test_no_replacement_is_offered_where_it_could_change_the_value(text):
    assert not re.search("write `|did you mean|remove it", get_hint(text) or "")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Z: np.uint[a]; Y = Z", "write `uint64`"),
        ("Z: torch.float[a]; Y = Z", "write `float32`"),
        ("Y = sum(M, dims=1)", "write `axis`"),
        ("Y = smu(u)", "did you mean `sum`?"),
        ("Y = sofmax(u)", "did you mean `softmax`?"),
    ],
)
def test_suggested_names(text, expected):
    assert get_hint(text) == expected


@pytest.mark.parametrize("literal", [300, -1, 2**40, 10**40 + 10**30])
def test_a_widened_literal_gives_the_exact_product(literal):
    spec = apply_replacement(f"Q: u8[n]\nY = Q * {literal}")
    assert evaluate_spec(spec, {"Q": [255]})["Y"].item() == pytest.approx(255 * literal, rel=1e-15)


@pytest.mark.parametrize("declaration", ["", "M: auto[n]"])
def test_a_suggested_declaration_adds_no_rounding(declaration):
    definition = "M = S" if declaration else "M[i, j] = S[i, j] if j <= i else -inf"
    template = f"Q: f16[n, d]; S = Q @ Q.T\n{{}}\n{definition}\nY = softmax(M)"
    suggestion = re.search("`(M: .*)`", get_errors(template.format(declaration))[0].hint)[1].replace("extent", "n")
    # The scores exceed float16's maximum, so rounding them would give NaN.
    assert evaluate_spec(template.format(suggestion), {"Q": [[300], [400]]})["Y"][1].tolist() == [0, 1]


def test_the_logsumexp_formula():
    statement, formula = re.findall("`(.*?)`", get_hint("Y = logsumexp(X)"))
    actual = evaluate_spec(f"{HEADER}{statement}; Y = {formula}", ARRAYS)["Y"]
    assert actual == pytest.approx(scipy.special.logsumexp(ARRAYS["X"]))


@pytest.mark.parametrize("wrapper", ["np.dot({}, M)", "dot({}, M)", "{}.transpose(1, 0)"])
def test_deeply_nested_library_calls_give_one_error(wrapper):
    expression = "M"
    for _ in range(90):
        expression = wrapper.format(expression)
    assert len(get_errors(f"{HEADER}Y = {expression}")) == 1
