"""How columns become inputs and outputs become columns. No Ray is started here."""

from contextlib import closing

import numpy as np
import pytest

from onnxkiln import InputError
from tests.support.models import build, normal

pytestmark = pytest.mark.system

TABLE = normal(20, 3)
LOOKUP = build(
    """(int64[N,L] ids) => (float[N,L,3] vectors, float[N] total) {
        vectors = Gather(table, ids)
        total = ReduceSum<keepdims=0>(vectors, axes)
    }""",
    {"table": TABLE, "axes": [1, 2]},
)
IMAGE = build("(float[N,2,3] x) => (float[N,2,3] y) { y = Neg(x) }")


@pytest.fixture(scope="module")
def pa():
    import pyarrow

    return pyarrow


def run(model, batch, **options):
    from onnxkiln.serving.ray import ModelActor

    with closing(ModelActor(model, **options)) as actor:
        return actor(batch)


@pytest.mark.parametrize("target", ["native", "ort"])
def test_lists_may_differ_in_length_and_bad_rows_say_why(pa, target):
    rows = [[0], [1, 2, 3], None, [4], [5, None], [20], [6, 7]]
    table = pa.table({"id": list("abcdefg"), "ids": pa.array(rows, pa.list_(pa.int32()))})
    result = run(LOOKUP, pa.concat_tables([table.slice(1, 3), table.slice(4)]), target=target)
    assert result.column_names == ["id", "vectors", "total", "error"]
    by_id = {row["id"]: row for row in result.to_pylist()}
    for name, ids in (("b", [1, 2, 3]), ("d", [4]), ("g", [6, 7])):
        np.testing.assert_array_equal(by_id[name]["vectors"], TABLE[ids])
        assert by_id[name]["total"] == pytest.approx(TABLE[ids].sum(), abs=1e-5)
        assert by_id[name]["error"] is None
    assert by_id["c"]["error"] == 'column "ids" is null'
    assert by_id["e"]["error"] == 'column "ids" holds a null'
    assert by_id["f"]["error"]
    assert all(by_id[name]["vectors"] is by_id[name]["total"] is None for name in "cef")


def test_the_schema_is_the_same_with_no_good_row(pa):
    good = pa.table({"ids": [[1]]})
    schemas = {
        run(LOOKUP, rows).schema for rows in (good, good.slice(0, 0), pa.table({"ids": [[99]]}))
    }
    assert len(schemas) == 1


def test_a_number_that_would_change_fails_its_row(pa):
    errors = run(LOOKUP, pa.table({"ids": [[1.0], [1.5], [float("nan")]]}))["error"].to_pylist()
    assert errors[0] is None
    assert errors[1:] == [f'column "ids" holds {x}, which int64 cannot' for x in ("1.5", "nan")]


@pytest.mark.parametrize("form", ["nested", "flat", "fixed", "tensor", "numpy", "pandas"])
def test_every_spelling_of_a_tensor_column_is_read(pa, form):
    import pandas

    x = normal(4, 2, 3)
    batch = {
        "nested": lambda: pa.table({"x": x.astype(float).tolist()}),
        "flat": lambda: pa.table({"x": x.reshape(4, 6).tolist()}),
        "fixed": lambda: pa.table({"x": pa.FixedSizeListArray.from_arrays(x.ravel(), 6)}),
        "tensor": lambda: pa.table({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(x)}),
        "numpy": lambda: {"x": x},
        "pandas": lambda: pandas.DataFrame({"x": list(x)}),
    }[form]()
    np.testing.assert_array_equal(run(IMAGE, batch)["y"].to_pylist(), -x)


def test_numpy_batches_may_be_ragged():
    ids = np.array([np.array([1, 2]), np.array([3])], object)
    result = run(LOOKUP, {"ids": ids, "id": np.arange(2)}, keep=["id"], outputs=["vectors"])
    assert result.column_names == ["id", "vectors", "error"]
    assert result["vectors"].to_pylist() == [TABLE[each].tolist() for each in ids]


def test_a_ragged_or_misshapen_row_fails_alone(pa):
    rows = [[[1, 2, 3], [4, 5, 6]], [[1, 2], [3, 4, 5, 6]], [[1, 2, 3]], []]
    errors = run(IMAGE, pa.table({"x": rows}))["error"].to_pylist()
    assert errors[:2] == [None, 'column "x" holds lists of different lengths']
    assert all("shape" in error for error in errors[2:])


def test_a_row_may_be_a_whole_input_or_one_number(pa):
    negate = build("(float[L] x) => (float[L] y) { y = Neg(x) }")
    assert run(negate, pa.table({"x": [[1, 2], [3]]}))["y"].to_pylist() == [[-1, -2], [-3]]
    assert run(negate, pa.table({"x": [1, 2]}))["y"].to_pylist() == [-1, -2]


@pytest.mark.parametrize(
    ("columns", "options", "cause"),
    [
        ({"tokens": [[1]]}, {}, 'takes "ids", but the columns are "tokens"'),
        ({"ids": ["text"]}, {}, 'column "ids" is string'),
        ({"ids": [[1]]}, {"keep": ["id"]}, 'no column "id"'),
        ({"ids": [[1]], "total": [1]}, {}, '"total" cannot pass through'),
        ({"ids": [[1]]}, {"outputs": ["totals"]}, 'Did you mean "total"'),
    ],
)
def test_columns_that_cannot_work_are_refused_at_once(pa, columns, options, cause):
    with pytest.raises(InputError, match=cause):
        run(LOOKUP, pa.table(columns), **options)
