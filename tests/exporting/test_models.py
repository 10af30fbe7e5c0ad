"""Each kind of model either answers from its library as in Python, or is refused by name."""

import ctypes

import numpy as np
import pytest

import onnxkiln
from onnxkiln.exporting.binding import CallFailed, ExportedModel
from tests.support import padded
from tests.support.exports import MATHS, assert_identical, maths_inputs, opened
from tests.support.models import build, normal
from tests.support.tabular import one_node, texts
from tests.support.training import converted, table

pytestmark = pytest.mark.system

ONE_CPU = {"cpu": "x86-64-v3"}


def answers_as_python(source, folder, *cases):
    made = onnxkiln.export(source, folder, samples=cases[:1], **ONE_CPU)
    assert made.check.status == "passed"
    session = onnxkiln.load(source, target="native", samples=cases[:1], **ONE_CPU)
    with opened(made) as model:
        for case in cases:
            assert_identical(model.run(case), session.run(case))
    return made


def test_division_by_zero_is_an_error_that_names_the_node(tmp_path):
    source = build("(int64[N] a, int64[N] b) => (int64[N] y) { [ratio] y = Div(a, b) }")
    inputs = {"a": np.array([7]), "b": np.array([2])}
    made = answers_as_python(source, tmp_path, inputs)
    with opened(made) as model, pytest.raises(CallFailed, match='divided by 0, in node "ratio"'):
        model.run(inputs | {"b": np.array([0])})


@pytest.mark.filterwarnings("ignore")
def test_a_pipeline_takes_its_columns_of_strings(tmp_path):
    import pandas as pd
    from skl2onnx import to_onnx
    from sklearn.compose import make_column_transformer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    towns = np.resize(texts("Köln", "", "Oslo", "a b"), 40)
    rows = pd.DataFrame({"town": pd.Series(towns, dtype=object), "age": normal(40)})
    columns = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["town"]), remainder="passthrough"
    )
    pipeline = make_pipeline(columns, LogisticRegression()).fit(rows, towns == "Köln")
    made = onnxkiln.export(to_onnx(pipeline, rows[:1]), tmp_path, **ONE_CPU)
    rows.loc[2, "town"] = "unseen"
    with opened(made) as model:
        _, chances = model.run({name: rows[[name]].to_numpy() for name in rows}).values()
    np.testing.assert_allclose(chances, pipeline.predict_proba(rows), atol=1e-6)
    assert made.check.reason == "compared x86-64-v3 with the source"


def test_an_output_may_repeat_strings_that_the_model_does_not_know(tmp_path):
    source = build(
        """(string[N] a, string[N] b) => (string[N] y, bool[N] same) {
            y = Identity(b)
            same = Equal(a, b)
        }""",
        opset=19,
    )
    many = np.arange(300).astype(str).astype(object)
    with opened(onnxkiln.export(source, tmp_path, **ONE_CPU)) as model:
        for a, b in (
            (texts("é", "", "x"), texts("é", "x", "x")),
            (many, many[::-1]),
            (many[:0],) * 2,
        ):
            answer = model.run({"a": a, "b": b})
            assert (answer["y"].tolist(), answer["same"].tolist()) == (
                b.tolist(),
                (a == b).tolist(),
            )


@pytest.mark.parametrize(
    ("head", "padding"),
    [(padded.MEAN, "keep"), ("y = Identity(shares)", "skip")],
    ids=["pooled", "two axes of positions"],
)
def test_padding_is_skipped_as_in_python(tmp_path, head, padding):
    source, options = padded.encoder(head=head), {"padding": padding, **ONE_CPU}
    made = onnxkiln.export(source, tmp_path, **options)
    session = onnxkiln.load(source, target="native", **options)
    assert any(each.name == "skip_padding" and not each.reason for each in made.rewrites)
    many = padded.batch(*("1" * n + "0" * (40 - n) for n in range(41)), "10" * 20)
    with opened(made) as model:
        for case in (many, padded.batch("1010"), padded.batch("111", "111"), padded.batch("10")):
            assert_identical(model.run(case), session.run(case))
        many["ids"][35, 39] = 777  # The source refuses this even in the padding.
        with pytest.raises(CallFailed, match="outside an axis"):
            model.run(many)


@pytest.mark.parametrize("labels", [[-7, 3, 2**40], ["", 'a "b" ??/', "größer"]], ids=str)
@pytest.mark.filterwarnings("ignore")
def test_a_classifiers_maps_are_a_matrix_with_keys(tmp_path, labels):
    from sklearn.ensemble import RandomForestClassifier

    x, classes = table(300, 5, classes=3)
    forest = RandomForestClassifier(8, random_state=0).fit(x, np.array(labels)[classes])
    source = converted(forest, x)
    assert "ZipMap" in {node.op_type for node in source.graph.node}
    made = onnxkiln.export(source, tmp_path, **ONE_CPU)
    assert made.check.status == "passed" and not made.check.unseen
    session = onnxkiln.load(source, target="native", **ONE_CPU)
    with opened(made) as model:
        predicted, chances = model.run({"X": x}).values()
        assert predicted.tolist() == forest.predict(x).tolist()
        np.testing.assert_allclose(chances, forest.predict_proba(x), atol=1e-6)
        plain, mapped = model.c.kiln_output_specs(model.handle, None)[:2]
        assert not plain.keys and mapped.keys.contents.copy().tolist() == labels
        assert (mapped.dtype, mapped.shape[: mapped.rank]) == (1, [-1, 3])
        for rows in (x[:0], x[:1], x):
            maps = model.run_as_source({"X": rows})["output_probability"]
            assert maps == session.run({"X": rows})["output_probability"]


@pytest.mark.filterwarnings("ignore:.*not checked")  # ONNX Runtime lacks some in float64.
def test_every_maths_function_is_the_systems_own(tmp_path):
    made = onnxkiln.export(MATHS, tmp_path, **ONE_CPU)
    session = onnxkiln.load(MATHS, target="native", **ONE_CPU)
    with opened(made) as model:
        for inputs in (maths_inputs(), maths_inputs(scale=1e10)):
            np.testing.assert_equal(model.run(inputs), session.run(inputs))


def test_transforms_chains_sequences_and_narrow_types(tmp_path):
    source = build(
        """(float[N,L,1] signal, float[1,8,H,W] image, float16[K] half, bool[K] flags)
            => (float[N,L,2] spectrum, float[1,8,H,W] mixed, float[M] joined,
                float16[K] chosen, int64[1,?] places) {
            spectrum = DFT<axis = 1>(signal)
            wide = Conv(image, widen)
            apart = Conv<group = 40, pads = [1, 1, 1, 1]>(wide, window)
            mixed = Conv(apart, narrow)
            full = Cast<to = 1>(half)
            items = SequenceConstruct(full, full)
            joined = ConcatFromSequence<axis = 0>(items)
            negated = Neg(half)
            chosen = Where(flags, half, negated)
            places = NonZero(flags)
        }""",
        {
            "widen": normal(40, 8, 1, 1),
            "window": normal(40, 1, 3, 3),
            "narrow": normal(8, 40, 1, 1),
        },
    )
    cases = [
        {
            "signal": normal(2, length, 1),
            "image": normal(1, 8, side, side),
            "half": normal(count).astype(np.float16),
            "flags": normal(count, seed=1) > 0,
        }
        for length, side, count in [(16, 9, 5), (400, 70, 1000), (97, 1, 0)]
    ]
    answers_as_python(source, tmp_path, *cases)


@pytest.mark.filterwarnings("ignore:.*not checked")
@pytest.mark.parametrize(("system", "cpu"), [("linux", "armv8-a"), ("macos", None)])
def test_other_systems_have_every_maths_function(tmp_path, system, cpu):
    assert (
        b"atanhf\0" in onnxkiln.export(MATHS, tmp_path, "m", system, cpu=cpu).library.read_bytes()
    )


def test_outputs_that_repeat_or_are_no_results(tmp_path):
    source = build(
        """(float[2] unused, float[N] x) => (float[N] y, float[N] x, float[N] y, float[3] w) {
            y = Neg(x)
        }""",
        {"w": normal(3)},
    )
    made = answers_as_python(source, tmp_path, {"unused": normal(2), "x": normal(4)})
    with ExportedModel(made.library, made.weights) as model:
        model.c.kiln_output_specs(model.handle, ctypes.byref(count := ctypes.c_int32()))
        assert count.value == 3


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (build("(float[N] x) => (float[M] y) { y = Unique(x) }"), r"\(Unique\) needs Python"),
        (
            one_node("DictVectorizer", {"x": {1: 2.0}}, int64_vocabulary=[1]),
            r'input "x" of DictVectorizer is map\(int64',
        ),
        (
            build("(float[N] x) => (seq(float[N]) y) { y = SequenceConstruct(x, x) }"),
            r'output "y" of SequenceConstruct is seq\(tensor\(float\)\)',
        ),
        (
            build("(float[N] x) => (float[N] y) { y = my.Own(x) }", domains={"my": 1}),
            "Own",
        ),
    ],
    ids=["host step", "map", "sequence", "unknown"],
)
def test_what_needs_python_is_refused_by_its_operator(tmp_path, source, words):
    with pytest.raises(onnxkiln.UnsupportedError, match=words):
        onnxkiln.export(source, tmp_path, **ONE_CPU)
    assert not any(tmp_path.iterdir())
