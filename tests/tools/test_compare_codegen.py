"""The comparison of generated code ignores renamed identifiers, and nothing else."""

from tools.compare_codegen import normalize_identifiers

SOURCE = """\
static inline float twice(float x)
{
    return x * 2.0f;
}

kernel __attribute__((reqd_work_group_size(1, 1, 1))) void map_Y_0(
    global float *restrict X_,
    global float *restrict Y_)
{
    Y_[0] = twice(X_[0]);
}
"""


def test_renamed_identifiers_are_equal():
    renamed = SOURCE.replace("twice", "doubled").replace("X_", "input_").replace("map_Y_0", "other").replace(" x", " a")
    assert renamed != SOURCE
    assert normalize_identifiers(renamed) == normalize_identifiers(SOURCE)


def test_swapped_operands_and_changed_constants_differ():
    for changed in (SOURCE.replace("Y_[0] = twice(X_[0])", "X_[0] = twice(Y_[0])"), SOURCE.replace("2.0f", "3.0f")):
        assert normalize_identifiers(changed) != normalize_identifiers(SOURCE)
