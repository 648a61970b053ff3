"""The parser of typed and pasted values: it returns the intended tensor or names the cause, and never misreads."""

import itertools
import json
import math
import random
import sys

import numpy as np
import pytest

# JSON carries the results, because Playwright's own serialization is slow for many small values.
_PARSE_SCRIPT = """async (cases) => {
    const { parseValues, formatValues } = await import("/playground/js/parsing/values.js");
    const toJson = (values) => formatValues(values).replaceAll("\\n", "");
    return JSON.stringify(JSON.parse(cases).map(([text, rank]) => {
        try {
            const { values, shape } = parseValues(text, rank);
            return { values: toJson(values), shape };
        } catch (error) {
            if (!(error instanceof SyntaxError)) throw error;
            const choices = (error.interpretations ?? []).map((choice) => [choice.description, toJson(choice.values)]);
            return { error: error.message, choices: Object.fromEntries(choices) };
        }
    }));
}"""
MATRIX = [[1, 2], [3, 4]]

ACCEPTED = [
    ("1, 2.5, -3", 1, [1, 2.5, -3]),
    ("1,2,3,", 1, [1, 2, 3]),
    ("1, 2,\n3", 1, [1, 2, 3]),
    ("1\r\n2\r\n\r\n", 1, [1, 2]),
    ("1;2;3", 1, [1, 2, 3]),
    ("\ufeff.5\u00a0+1e3 \u22122 1.", 1, [0.5, 1000, -2, 1]),
    ("9223372036854775807 -\u221e", 1, [2**63 - 1, -math.inf]),
    (" 7 ", 0, 7),
    ("1\t2\n3\t4\n", 2, MATRIX),
    ("1\t2\t\n3\t4\t\n\t\t\n", 2, MATRIX),
    ("1, 2\r3, 4", 2, MATRIX),
    ("1;2\n3;4", 2, MATRIX),
    ("1 2; 3 4", 2, MATRIX),
    ("1 2;\n3 4;", 2, MATRIX),
    ('"1","2"\n"3","4"', 2, MATRIX),
    ("```csv\n1, 2\n3, 4\n```\n", 2, MATRIX),
    ("0.5,1\n2,3", 2, [[0.5, 1], [2, 3]]),
    ("1\u202f000\n2\u2009500.5", 2, [[1000], [2500.5]]),
    ("1\u202f000 2'000", 1, [1000, 2000]),
    ("1,5\t1.234,5\n-2\t1\u00a0000", 2, [[1.5, 1234.5], [-2, 1000]]),
    ("1,000\t2.5", 1, [1000, 2.5]),
    ('"1,234.5",2', 1, [1234.5, 2]),
    ("[[1,2],[3,4]]", 2, MATRIX),
    ("[[1. 2.]\n [3. 4.]]", 2, MATRIX),
    ("[1 2]\n[3 4]", 2, MATRIX),
    ("[1,2,\n3,4,]", 1, [1, 2, 3, 4]),
    ('[True, false, -Inf, "Infinity", np.True_]', 1, [True, False, -math.inf, math.inf, True]),
    ("[]", 1, []),
    ("array([], shape=(0, 3), dtype=float64)", 2, []),
    ("Out[3]: array([[1, 2],\n       [3, 4]], dtype=int8)", 2, MATRIX),
    ("[np.array([1, 2]), np.array([3, 4])]", 2, MATRIX),
    ("array(2.5, dtype=float32)", 0, 2.5),
    ("[np.float64(0.5), np.int32(2)]", 1, [0.5, 2]),
    ("tensor([1.5000, 2.0000], device='cuda:0',\n       dtype=torch.float16, grad_fn=<MulBackward0>)", 1, [1.5, 2]),
    ("Array([1., 2.], dtype=float32, weak_type=True)", 1, [1, 2]),
]

REJECTED = [
    ("1\t2\t\n\t3\t4\n5\t6\t", 2, "row 1, column 3: a value is missing"),
    ("\t1\n2\t3", 2, "row 1, column 1: a value is missing"),
    ("1 2 3\n4 5", 2, "row 2, column 3: a value is missing"),
    ("1,,2", 1, "row 1, column 2: a value is missing"),
    ("1;;2\n3;4;5", 2, "row 1, column 2: a value is missing"),
    ("1\n\n2", 1, "row 2 is empty"),
    ("\n1\n2", 1, "row 1 is empty"),
    ("1\t2\n\t\n3\t4", 2, "row 2 is empty"),
    ("1 000\n2 000", 2, "row 1, column 2: `000` has a leading zero"),
    ("1,00,000", 1, "leading zero"),
    ("1 000\t2", 1, "`1 000` is not a number"),
    ("1\u202f5", 1, "is not a number"),
    ("1,5\t2.25", 1, "row 1, column 2: `2.25` is not a number"),
    ("x\ty\n1\t2", 2, "row 1, column 1: `x` is not a number"),
    ("1\t#DIV/0!", 1, "`#DIV/0!` is not a number"),
    ("(2.5)", 0, "is not a number"),
    ("10\u00b2", 0, "is not a number"),
    ("0\t1.5\n1\t2.5", 1, "the input needs one row or one column"),
    ("1 2", 0, "the input needs one value"),
    ("1 2", 3, "3 levels of brackets"),
    ("1e999", 1, "too large"),
    ("1e-999", 1, "too small"),
    ("", 1, "no values"),
    ("[1, 2", 1, "never closed"),
    ("[1]]", 1, "closes nothing"),
    ("[1,\n,2]", 1, "line 2: a value is missing"),
    ("[,1]", 1, "a value is missing"),
    ("[[1, 2],\n [3]]", 2, "line 2: item 2 is a list of length 1, but item 1 is a list of length 2"),
    ("[1, 2]", 2, "the input has rank 2"),
    ("[1 2; 3 4]", 1, "`;` does not separate values"),
    ("[1,5 2,5]", 1, "`1,5` may be one number or two"),
    ("[1,234, 5,678]", 1, "`1,234` may be one number or two"),
    ("[1 234, 5 678]", 1, "`1 234` may be one number or two"),
    ("[1,000]", 1, "leading zero"),
    ("array([  0,   1, ..., 999], shape=(1000,))", 1, "values that were not printed"),
    ("np.zeros([2, 3])", 1, "is not a number"),
    ("[np.exp(1)]", 1, "is not a number"),
    ("array([1, 2], ndmin=2)", 1, "needs a `)`"),
    ("array([1, 2]) * 2", 1, "`*` is not a number"),
    ("[" * 100_000, 1, "nested too deeply"),
]

AMBIGUOUS = [
    ("1,5\n2,5", 2, {"separate values": [[1, 5], [2, 5]], "decimal commas": [[1.5], [2.5]]}),
    ("1,5\n2,5", 1, {"decimal commas": [1.5, 2.5]}),
    ("1,5 2,5", 1, {"decimal commas": [1.5, 2.5]}),
    ("1,5;2,5", 1, {"decimal commas": [1.5, 2.5]}),
    ("1,5", 0, {"decimal commas": 1.5}),
    ("1,000\n2,000", 2, {"decimal commas": [[1], [2]], "thousands separators": [[1000], [2000]]}),
    ("1,000\t2", 1, {"decimal commas": [1, 2], "thousands separators": [1000, 2]}),
    ("1,234.5", 1, {"separate values": [1, 234.5], "thousands separators": [1234.5]}),
    ("100\u00a0200", 1, {"separate values": [100, 200], "thousands separators": [100200]}),
    ("1;2", 2, {"one row": [[1, 2]], "one column": [[1], [2]]}),
]


@pytest.fixture(scope="module")
def parse_cases(browser, service):
    """A function that parses each (text, rank) in the browser, giving its `values` and `shape`, or an `error`."""
    page = browser.new_page()
    page.goto(service.url)

    def parse_in_browser(cases):
        results = json.loads(page.evaluate(_PARSE_SCRIPT, json.dumps([case[:2] for case in cases])))
        for result in results:
            if "error" in result:
                result["choices"] = {name: json.loads(text) for name, text in result["choices"].items()}
            else:
                result["values"] = json.loads(result["values"])
        return zip(cases, results, strict=True)

    yield parse_in_browser
    page.close()


def test_unambiguous_text_gives_its_values(parse_cases):
    for (text, _, expected), result in parse_cases(ACCEPTED):
        assert result.get("values") == expected, (text, result)
        assert tuple(result["shape"]) == np.shape(expected), text


def test_invalid_text_gives_the_cause_and_its_location(parse_cases):
    for (text, _, message), result in parse_cases(REJECTED):
        assert message in result.get("error", ""), (text[:80], result)


def test_ambiguous_text_gives_its_interpretations(parse_cases):
    for (text, _, expected), result in parse_cases(AMBIGUOUS):
        assert result.get("choices") == expected, (text, result)


def _generate_matrix(rng, min_extent=1):
    """Return values with at most three decimals, whose magnitudes and signs vary between matrices."""
    row_count, column_count = rng.randint(min_extent, 4), rng.randint(min_extent, 4)
    scale, decimals, low = 10 ** rng.randint(1, 7), rng.randint(0, 3), rng.choice([0, -1])
    return [[round(rng.uniform(low, 1) * scale, decimals) for _ in range(column_count)] for _ in range(row_count)]


def _format_number(value, decimal_mark=".", group_separator=""):
    return f"{value:,}".removesuffix(".0").translate({ord(","): group_separator, ord("."): decimal_mark})


def test_whatever_numpy_and_python_print_reads_back_exactly(parse_cases):
    rng = np.random.default_rng(0)
    cases = []
    for dtype, rank, _ in itertools.product(["float64", "int64", "uint8", "bool"], range(5), range(8)):
        shape = rng.integers(1, 6 if rank > 1 else 40, rank)
        if dtype == "float64":
            array = rng.normal(size=shape) * 10.0 ** rng.integers(-12, 12)
            array = np.where(rng.random(shape) < 0.1, rng.choice([np.nan, np.inf, -np.inf], shape), array)
        else:
            array = np.asarray(rng.integers(-(2**63), 2**63, shape) >> rng.integers(64)).astype(dtype)
        with np.printoptions(floatmode="unique", threshold=sys.maxsize):
            texts = [repr(array), str(array), str(array.tolist()), json.dumps(array.tolist(), separators=(",", ":"))]
            texts += [json.dumps(array.tolist(), indent=2), repr(list(array) if rank else array[()])]
        cases += [(text, rank, array) for text in texts]
    for (text, _, expected), result in parse_cases(cases):
        assert "values" in result, (text, result)
        np.testing.assert_array_equal(np.array(result["values"], expected.dtype), expected, text, strict=True)


def test_a_table_in_any_locale_is_read_correctly_or_offers_the_correct_interpretation(parse_cases):
    rng = random.Random(1)
    locales = [(".", ""), (".", ","), (".", "'"), (",", ""), (",", "."), (",", "\u202f"), (",", "\u00a0")]
    cases = []
    while len(cases) < 3000:
        matrix, (decimal_mark, group_separator) = _generate_matrix(rng), rng.choice(locales)
        delimiter = rng.choice(["\t", ";", ",", ", ", " "])
        rows = [[_format_number(value, decimal_mark, group_separator) for value in row] for row in matrix]
        if delimiter == ",":
            rows = [[f'"{cell}"' if "," in cell else cell for cell in row] for row in rows]
        text = rng.choice(["\n", "\r\n"]).join(delimiter.join(row) for row in rows) + rng.choice(["", "\n"])
        # Without a decimal comma in the text, a point is always a decimal point. One line with `;` is MATLAB's syntax.
        if (group_separator == "." and "," not in "".join(itertools.chain(*rows))) or (len(rows) == 1 and ";" in text):
            continue
        is_vector = 1 in np.shape(matrix) and rng.random() < 0.5
        cases.append((text, 1, np.ravel(matrix).tolist()) if is_vector else (text, 2, matrix))

    accepted_count = 0
    for (text, _, expected), result in parse_cases(cases):
        if "values" in result:
            assert result["values"] == expected, text
            accepted_count += 1
        elif result["choices"]:
            assert expected in result["choices"].values(), (text, result)
        else:
            assert "\t" not in text and ";" not in text, (text, result)
    assert accepted_count > 0.6 * len(cases)


def test_an_empty_cell_is_reported_at_its_position(parse_cases):
    rng = random.Random(2)
    cases = []
    for _ in range(1000):
        rows = [[_format_number(value) for value in row] for row in _generate_matrix(rng, min_extent=2)]
        row_index, column_index = rng.randrange(len(rows)), rng.randrange(len(rows[0]))
        rows[row_index][column_index] = ""
        delimiter = rng.choice(["\t", ";", ",", ", "])
        message = f"row {row_index + 1}, column {column_index + 1}: a value is missing"
        cases.append(("\n".join(delimiter.join(row) for row in rows), 2, message))
    for (text, _, expected), result in parse_cases(cases):
        assert result.get("error") == expected, (text, result)


def test_random_text_gives_a_rectangular_tensor_or_a_syntax_error(parse_cases):
    rng = random.Random(3)
    tokens = ["1", "25", "000", "3.5", "-", "nan", *'[[]](),,;\t\n  "\u00a0\u202f', "array(", ", dtype=int8"]
    cases = [("".join(rng.choices(tokens, k=rng.randint(1, 8))), rng.randint(0, 2)) for _ in range(10_000)]
    accepted = [(case, result) for case, result in parse_cases(cases) if "values" in result]
    assert len(accepted) > 100
    for (text, rank), result in accepted:
        assert np.shape(result["values"]) == tuple(result["shape"]), text
        assert len(result["shape"]) == rank or 0 in result["shape"], text
