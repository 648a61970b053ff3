"""The page's algorithms, each compared with a simple Python implementation."""

import random

import numpy as np


def _get_longest_common_subsequence_length(before, after):
    row = [0] * (len(after) + 1)
    for left in before:
        previous_row, row = row, [0]
        for index, right in enumerate(after):
            row.append(previous_row[index] + 1 if left == right else max(row[index], previous_row[index + 1]))
    return row[-1]


def test_a_diff_is_correct_and_minimal(app):
    rng = random.Random(0)
    for _ in range(150):
        before, after = (rng.choices("abc", k=rng.randrange(12)) for _ in range(2))
        edits = app.call_function("diff", "computeDiff", before, after)
        assert [edit["text"] for edit in edits if edit["kind"] != "added"] == before
        assert [edit["text"] for edit in edits if edit["kind"] != "removed"] == after
        assert sum(edit["kind"] == "same" for edit in edits) == _get_longest_common_subsequence_length(before, after)


def test_every_finite_float16_round_trips_through_its_text(app):
    script = """async () => {
        const { formatElement } = await import("/playground/js/tensor.js");
        const values = new Float16Array(Uint16Array.from({ length: 0x7c00 }, (_, bits) => bits).buffer);
        return Array.from(values, (_, k) => formatElement({ dtype: "float16", values }, k)).join();
    }"""
    texts = app.page.evaluate(script).split(",")
    np.testing.assert_array_equal(np.float64(texts).astype(np.float16).view(np.uint16), np.arange(0x7C00))
    assert texts[np.float16(0.1).view(np.uint16)] == "0.1"


def test_pooling_keeps_the_maximum_of_each_cell(app):
    script = """async ([rows, columns]) => {
        const { poolTensor } = await import("/playground/js/tensor.js");
        const values = Int32Array.from({ length: rows * columns }, (_, k) => (k * 7919) % 100003);
        const { max, rowStep, columnStep } = await poolTensor({ values }, columns, 5, 7);
        return [[...max], rowStep, columnStep];
    }"""
    for rows, columns in [(1, 1), (3, 100), (401, 997), (1, 300_007)]:
        maxima, row_step, column_step = app.page.evaluate(script, [rows, columns])
        values = (np.arange(rows * columns) * 7919 % 100003).reshape(rows, columns)
        starts = [(row, column) for row in range(0, rows, row_step) for column in range(0, columns, column_step)]
        assert maxima == [values[row : row + row_step, column : column + column_step].max() for row, column in starts]
