"""`onnxkiln run` on CSV, JSON records and Parquet."""

import csv
import io
import json
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnxkiln.cli.app import status_of
from tests.support.models import build

PEOPLE = build(
    """(float[N,1] income, int64[N,1] age, string[N,1] city)
        => (float[N,1] half, int64[N,2] label) {
        half = Mul(income, share)
        code = ai.onnx.ml.LabelEncoder
            <keys_strings = ["Köln", " Oslo"], values_int64s = [1, 2]>(city)
        label = Concat<axis = 1>(age, code)
    }""",
    {"share": 0.5},
    domains={"ai.onnx.ml": 3},
)
MATRIX = build("(float[N,2] x) => (float[N,2] y) { y = Neg(x) }")
CLEAN = "id,city,age,income\n007,Köln,30,1234.5\n008, Oslo,41,\n"
SCORED = [
    ["id", "half", "label_0", "label_1"],
    ["007", "617.25", "30", "1"],
    ["008", "", "41", "2"],
]


@pytest.fixture
def run(tmp_path, monkeypatch, capsysbinary):
    monkeypatch.chdir(tmp_path)

    def run(content, *arguments, model=PEOPLE, name="in.csv", status=0):
        """The rows that it prints. With another status than 0, or None, its messages."""
        onnx.save(model, "model.onnx")
        if content is not None:
            Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        found = status_of(["run", "model.onnx", name, "--target", "ort", *arguments])
        out, err = capsysbinary.readouterr()
        assert found == (status or 0), err
        return err.decode() if status != 0 else list(csv.reader(io.StringIO(out.decode())))

    return run


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace(",", ";").replace("\n", ";\r") + ";;;;\r",
        CLEAN.replace("age,", "AGE , ").replace("Köln", " Ko\u0308ln ").replace("41,", "41.0,N/A"),
        f"\n{CLEAN}  \n\n",
    ],
)
def test_a_file_as_spreadsheets_save_it_gives_the_same_result(run, content):
    assert run(content) == SCORED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("1234.5", '"1,234"'), "line 2 of in.csv: column \"income\" holds '1,234'"),
        (CLEAN.replace("1234.5", "#DIV/0!"), "holds '#DIV/0!', but the model takes a number"),
        (CLEAN.replace("41", ""), 'line 3 of in.csv: column "age" has no value'),
        (CLEAN.replace("1234.5", "1,234.5"), "line 2 of in.csv has 5 values"),
        (f"Report,,,\n,,,\n{CLEAN}", "no title above them"),
        (CLEAN.replace("Köln", '"Köln'), "line 2 of in.csv has a stray or unclosed quote"),
        (CLEAN.replace("id", "age"), 'two columns named "age"'),
        (CLEAN.encode("cp1252"), "CSV UTF-8"),
        ("", "in.csv is empty"),
    ],
)
def test_a_file_that_could_be_misread_is_refused_and_nothing_is_written(run, content, message):
    assert message in run(content, "-o", "out.csv", status=2)
    assert not Path("out.csv").exists()


def test_rows_that_may_not_be_data_give_a_warning(run):
    assert "line 4 of in.csv looks like totals" in run(f"{CLEAN}Total,,71,5\n", status=None)
    assert "line 3 of in.csv has no values" in run(CLEAN.replace("008", ",,,\n008"), status=None)


def test_an_empty_cell_of_the_only_column_is_not_skipped_in_silence(run):
    model = build("(float[N,1] x) => (float[N,1] y) { y = Neg(x) }")
    assert "line 4 of in.csv has no values" in run("x\n1\n2\n\n3\n", model=model, status=None)
    assert run("x\n1\n2\n\n", model=model, status=None) == ""


@pytest.mark.parametrize("separator", ["\t", ";"])
def test_commas_in_names_and_numbers_are_not_taken_for_the_separator(run, separator):
    content = "Height, m|Weight, kg\n1,5|70,25\n".replace("|", separator)
    assert run(content, "--decimal-comma", model=MATRIX)[1:] == [["-1.5", "-70.25"]]
    assert run("a;b,c\n1,2\n", model=MATRIX)[1:] == [["-1.0", "-2.0"]]


@pytest.mark.parametrize(
    ("dtype", "number"), [("int64", -(2**53) - 1), ("int64", 2**63 - 1), ("uint64", 2**63 + 1)]
)
def test_a_long_whole_number_keeps_every_digit(run, dtype, number):
    model = build(f"({dtype}[N] x) => ({dtype}[N] y) {{ y = Identity(x) }}")
    expected = [["y"], [str(number)], ["7"]]
    assert run(f"x\n{number} \n7.0\n", model=model) == expected
    assert run(f'{{"x": {number}}}\n{{"x": 7.0}}', model=model, name="in.jsonl") == expected
    assert f"but the model takes {dtype}" in run(f"x\n{2**64}\n", model=model, status=2)


def test_a_workbook_is_refused_with_the_way_out(run):
    with zipfile.ZipFile("in.xlsx", "w") as workbook:
        workbook.writestr("xl/workbook.xml", "<workbook/>")
    assert "CSV UTF-8" in run(None, name="in.xlsx", status=2)


def test_points_that_may_stand_between_thousands_are_not_read_as_decimal_marks(run):
    message = run("a;b\n950;31\n52.000;58\n", model=MATRIX, status=2)
    assert "line 3 of in.csv: column \"a\" holds '52.000', which is ambiguous" in message
    for content in ("a;b\n1.125;0.5\n", "a,b\n1.125,2\n"):
        assert run(content, model=MATRIX)[1][0] == "-1.125"


def test_a_decimal_comma_takes_a_flag(run):
    content = CLEAN.replace(",", ";").replace(".", ",")
    assert "--decimal-comma" in run(content, status=2)
    assert run(content, "--decimal-comma") == SCORED
    assert "has a point" in run(content.replace("1234,5", "1.234"), "--decimal-comma", status=2)


def test_a_matrix_takes_the_columns_in_order_but_for_those_to_keep(run):
    content = "b,y,a\n1,yes,2\n"
    assert "--keep" in run(content, model=MATRIX, status=2)
    expected = [["y_input", "y_0", "y_1"], ["yes", "-1.0", "-2.0"]]
    assert run(content, "--keep", "y", model=MATRIX) == expected
    assert "--no-header" in run("1,2\n3,4\n", model=MATRIX, status=2)
    assert len(run("1,2\n3,4\n", "--no-header", model=MATRIX)) == 3
    assert run("a,b\n", model=MATRIX) == [["y"]]


def test_text_that_a_spreadsheet_would_run_stays_text(run):
    notes = ["=1+1", "@SUM(A1)", "-2+3", "+cmd", "-1.5", "plain"]
    content = "=note,a,b\n" + "".join(f"{note},1,2\n" for note in notes)
    written = [row[0] for row in run(content, "--keep", "=note", model=MATRIX)]
    assert written == ["'=note", "'=1+1", "'@SUM(A1)", "'-2+3", "'+cmd", "-1.5", "plain"]


def test_rows_that_would_affect_each_other_run_one_by_one(run):
    graph = "(float[N,2] x) => (float[N,2] y) { most = ReduceMax(x) y = Div(x, most) }"
    found = run("a,b\n1,2\n1,4\n", model=build(graph))
    assert found[1:] == [["0.5", "1.0"], ["0.25", "1.0"]]


def test_a_map_gets_a_column_for_each_key(run):
    model = build(
        """(float[N,2] x) => (seq(map(string, float)) p) {
            p = ai.onnx.ml.ZipMap<classlabels_strings = ["no", "yes"]>(x)
        }""",
        domains={"ai.onnx.ml": 3},
    )
    assert run("a,b\n0.1,0.9\n", model=model) == [["p_no", "p_yes"], ["0.1", "0.9"]]


@pytest.mark.parametrize("name", ["in.json", "in.jsonl"])
def test_in_json_records_null_and_an_absent_key_are_missing(run, name):
    records = [{"b": 1}, {"a": 2, "b": None}]
    content = json.dumps(records) if name == "in.json" else "\n".join(map(json.dumps, records))
    run(content.encode("utf-8-sig"), "-o", "out.json", model=MATRIX, name=name)
    assert json.loads(Path("out.json").read_text()) == [{"y": [None, -1]}, {"y": [-2, None]}]


def test_null_is_missing_in_tensors_too_and_either_form_saves_as_the_other(run):
    run('{"x": [[1, null]]}', "-o", "out.csv", model=MATRIX, name="in.json")
    assert Path("out.csv").read_text().split() == ["y_0,y_1", "-1.0,"]
    run("a,b\n1,2\n", "-o", "out.npy", model=MATRIX)
    assert np.load("out.npy").tolist() == [[-1, -2]]


def test_the_output_does_not_replace_the_table(run):
    assert "would replace the input" in run(CLEAN, "-o", "in.csv", status=2)
    assert Path("in.csv").read_text("utf-8") == CLEAN


@pytest.mark.slow
def test_memory_does_not_grow_with_the_rows(run):
    def peak(count):
        Path("in.csv").write_text("a,b\n" + "1.25,2.5\n" * count)
        tracemalloc.start()
        run(None, "-o", "out.csv", model=MATRIX)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert Path("out.csv").read_text().count("\n") == count + 1
        return most

    peak(1)
    assert peak(30_000) < 1.5 * peak(6_000)


@pytest.mark.system
def test_parquet_keeps_the_types_of_its_columns(run):
    import pyarrow as pa
    import pyarrow.parquet as pq

    ids = pa.array(range(5000), pa.int16())
    pq.write_table(pa.table({"id": ids, "x": [[n, None] for n in range(5000)]}), "in.parquet")
    run(None, "-o", "out.parquet", model=MATRIX, name="in.parquet")
    found = pq.read_table("out.parquet")
    assert found["id"].combine_chunks() == ids
    np.testing.assert_array_equal(found["y"].to_pylist(), [[-n, np.nan] for n in range(5000)])
