"""`Session.run` takes a table of pandas, Polars or Arrow."""

import datetime
import decimal
from importlib import import_module

import numpy as np
import pytest

from onnxkiln import InputError, load
from tests.support.models import build

pytestmark = pytest.mark.system

BY_NAME = build(
    """(float[N,1] height_cm_, int64[N] id, string[N,1] city)
        => (float[N,1] a, int64[N] b, string[N,1] c) {
        a = Identity(height_cm_)
        b = Identity(id)
        c = Identity(city)
    }"""
)
MATRIX = build("(float[N,3] x) => (float[N,3] y) { y = Neg(x) }")
PEOPLE = {
    "note": ["x", "y"],
    "City": ["Köln", None],
    "id": [2**60 + 1, 2],
    "height(cm)": [1.5, None],
}


@pytest.fixture(params=["pandas", "nullable pandas", "polars", "pyarrow"])
def table(request):
    module = import_module(request.param.split()[-1])
    make = module.table if request.param == "pyarrow" else module.DataFrame
    return (lambda data: make(data).convert_dtypes()) if " " in request.param else make


def run(model, table):
    with load(model, target="ort") as session:
        return session.run(table)


def test_columns_go_to_inputs_by_name_with_the_models_types(table):
    a, b, c = run(BY_NAME, table(PEOPLE)).values()
    np.testing.assert_array_equal(a, np.float32([[1.5], [np.nan]]), strict=True)
    assert (b.tolist(), c.tolist()) == ([2**60 + 1, 2], [["Köln"], [""]])


def test_a_missing_category_stays_missing():
    import pandas as pd
    import pyarrow as pa

    people = pd.DataFrame(PEOPLE).astype({"City": "category", "height(cm)": "category"})
    for given in (people, pa.table(people), pa.record_batch(people)):
        a, _, c = run(BY_NAME, given).values()
        np.testing.assert_array_equal(a, [[1.5], [np.nan]])
        assert c.tolist() == [["Köln"], [""]]


@pytest.mark.parametrize("module", ["pandas", "polars", "pyarrow"])
def test_long_identifiers_keep_every_digit(module):
    import pyarrow as pa

    long = 2**60 + 1
    people = pa.table(PEOPLE | {"City": [long, None], "id": [decimal.Decimal(long), 2]})
    if module == "pandas":
        people = people.to_pandas(types_mapper={pa.int64(): import_module(module).Int64Dtype()}.get)
    elif module == "polars":
        people = import_module(module).from_arrow(people)
    _, b, c = run(BY_NAME, people).values()
    assert (b.tolist(), c.tolist()) == ([long, 2], [[str(long)], [""]])


def test_unsigned_identifiers_keep_every_digit():
    import pandas as pd

    model, ids = build("(uint64[N] x) => (uint64[N] y) { y = Identity(x) }"), [2**63 + 1, 7]
    assert run(model, pd.DataFrame({"x": ids}, dtype=object))["y"].tolist() == ids


def test_columns_go_to_a_matrix_in_order_and_missing_values_are_nan(table):
    found = run(MATRIX, table({"z": [1, None], "x": [0.5, 2.0], "flag": [True, None]}))["y"]
    np.testing.assert_array_equal(found, -np.float32([[1, 0.5, 1], [np.nan, 2, np.nan]]))


def test_a_column_of_lists_is_a_matrix(table):
    found = run(MATRIX, table({"id": [1, 2], "x": [[1, 2, 3], [4, 5, 6]]}))["y"]
    assert found.tolist() == [[-1, -2, -3], [-4, -5, -6]]


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (BY_NAME, PEOPLE | {"id": [1, None]}, 'column "id" has no value.* in row 1'),
        (BY_NAME, PEOPLE | {"id": [1.0, 2.5]}, 'column "id" holds 2.5.* int64, in row 1'),
        (BY_NAME, PEOPLE | {"height(cm)": ["1", "2"]}, "holds '1', but the model takes a number"),
        (BY_NAME, PEOPLE | {"height(cm)": [1e300, 1.5]}, r"holds 1e\+300"),
        (BY_NAME, PEOPLE | {"id": [datetime.datetime(2024, 1, 1)] * 2}, "holds the time"),
        (BY_NAME, {"id": [1]}, 'takes "height_cm_", "city", but the columns are "id"'),
        (MATRIX, {"a": [1], "b": [2]}, 'takes 3 columns in order, but the table has 2: "a", "b"'),
        (MATRIX, {"x": [[1, 2, 3], [4]]}, r"list of shape \(1,\) after ones of shape \(3,\)"),
    ],
)
def test_what_does_not_fit_is_named(table, model, data, message):
    with pytest.raises(InputError, match=message):
        run(model, table(data))
