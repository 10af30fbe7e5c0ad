"""Scalers, encoders, maps and text."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from onnxkiln.base.errors import InputError, UnsupportedError
from tests.support.models import build, normal
from tests.support.native import Native, request
from tests.support.tabular import node_agrees, one_node, same_as_ort, texts

pytestmark = pytest.mark.usefixtures("guard_pages")

X = np.concatenate([normal(6, 3), np.zeros((1, 3), np.float32), -np.ones((1, 3), np.float32)])
WORDS = texts(["b", "größe"], ["", "unseen"], ["a", "b"])


@pytest.mark.parametrize(
    ("op_type", "x", "attributes"),
    [
        ("Scaler", X, {"offset": [1.0, 2.0, 3.0], "scale": [2.0, 0.5, 1.0]}),
        ("Scaler", X.astype("f8") + 1e9, {"offset": [1e9], "scale": [2.0]}),
        ("Normalizer", X, {"norm": "MAX"}),
        ("Normalizer", (X * 9).astype("i4"), {"norm": "L1"}),
        ("Normalizer", X[0], {"norm": "L2"}),
        ("Binarizer", X, {"threshold": 0.0}),
        (
            "Imputer",
            np.where(X > 0, np.nan, X),
            {"imputed_value_floats": [1.0, 2.0, 3.0], "replaced_value_float": np.nan},
        ),
        ("Imputer", X.astype("i8"), {"imputed_value_int64s": [7], "replaced_value_int64": -1}),
        ("OneHotEncoder", WORDS, {"cats_strings": ["größe", "b", ""]}),
        ("OneHotEncoder", X * 2, {"cats_int64s": [0, -2, 10**12]}),
        ("CategoryMapper", WORDS, {"cats_strings": ["a", "b"], "cats_int64s": [5, 9]}),
        ("CategoryMapper", np.array([9, 0]), {"cats_strings": ["a", "b"], "cats_int64s": [5, 9]}),
        ("LabelEncoder", np.array([1, 2, -1]), {"classes_strings": ["a", "b"], "version": 1}),
        ("LabelEncoder", WORDS, {"keys_strings": ["a", "b"], "values_strings": ["b", "c"]}),
        (
            "LabelEncoder",
            np.float32([np.nan, -0.0, 1.5, -3, 2, np.inf]),
            {"keys_floats": [1.5, np.nan, 0.0, -3.0, 9.0], "values_int64s": range(5), "version": 4},
        ),
        (
            "LabelEncoder",
            WORDS,
            {
                "keys_tensor": numpy_helper.from_array(texts("b", "a")),
                "values_tensor": numpy_helper.from_array(np.int16([4, 6])),
                "default_tensor": numpy_helper.from_array(np.int16([42])),
                "version": 4,
            },
        ),
        ("DictVectorizer", {"b": 2.0, "z": 1.0}, {"string_vocabulary": ["a", "b", "c"]}),
        ("DictVectorizer", {3: 0.5, 9: 4.0}, {"int64_vocabulary": [9, 4, 3]}),
        ("CastMap", {5: 1.5, 2: -2.5, 3: 0.0}, {"cast_to": "TO_INT64"}),
        ("CastMap", {5: 1.5, 2: 7.0}, {"map_form": "SPARSE", "max_map": 4}),
        ("CastMap", {2: 0.25}, {"cast_to": "TO_STRING", "map_form": "SPARSE", "max_map": 4}),
        ("ZipMap", X, {"classlabels_strings": ["z", "a", "m"]}),
        ("ZipMap", X[0], {"classlabels_int64s": [3, 1, 2]}),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_operators_of_one_input(op_type, x, attributes):
    node_agrees(op_type, {"x": x}, **attributes)


@pytest.mark.parametrize("x", [X, WORDS, WORDS[0]])
def test_array_feature_extractor(x):
    node_agrees("ArrayFeatureExtractor", {"x": x, "places": np.array([[1], [0], [1]])})


def test_feature_vectorizer_cuts_and_fills():
    node_agrees("FeatureVectorizer", {"a": X, "b": X * 2}, inputdimensions=[2, 5])


def test_an_unknown_category_can_be_an_error():
    native = node_agrees("OneHotEncoder", {"x": WORDS[2:]}, cats_strings=["a", "b"], zeros=0)
    with pytest.raises(InputError, match="no known category: 3 of them"):
        native.run({"x": WORDS})


def test_a_bad_map_fails_alone():
    model = one_node("DictVectorizer", {"x": {"a": 1.0}}, string_vocabulary=["a", "b"])
    maps = [{"b": 2}, {"a": "text"}, {3: 1.0}, [{}, {}], [{}]]
    answers = Native(model).program.run_many([request({"x": each}) for each in maps], 1)
    assert [answers[n]["y"].tolist() for n in (0, 4)] == [[[0, 2]], [[0, 0]]]
    assert all(isinstance(answer, InputError) for answer in answers[1:4])


def test_strings_are_moved_compared_and_cast():
    model = build(
        """(string[N,2] x, float[M] f, string[K] digits)
            => (string[] moved, bool[] same, string[] written, int64[] parsed) {
            first = Gather <axis = 1> (x, zero)
            same = Equal(x, first)
            kept = Where(same, x, fill)
            moved = Concat <axis = 0> (kept, x)
            written = Cast <to = 8> (f)
            parsed = Cast <to = 7> (digits)
        }""",
        {"zero": [0], "fill": texts("größe")},
        opset=19,
    )
    inputs = {
        "x": WORDS,
        "f": np.float32([0.1, np.nan, -np.inf, 1e20]),
        "digits": texts("-12", "7"),
    }
    native = same_as_ort(model, inputs, inputs | {"x": texts(["new", "new"], [None, 3])})

    buffer = np.empty((6, 2), object)
    assert native.program.run(request(inputs, out={"moved": buffer}), 1)["moved"] is buffer
    assert buffer[3:].tolist() == WORDS.tolist()
    with pytest.raises(InputError, match="twelve"):
        native.run(inputs | {"digits": texts("twelve")})


@pytest.mark.parametrize(
    "attributes",
    [
        {"tokenexp": r"\w+", "mincharnum": 2, "mark": 1},
        {"tokenexp": ".", "mincharnum": 1, "mark": 0},
        {"separators": [" ", r"\.", ","], "mincharnum": 1, "mark": 0},
    ],
)
def test_tokenizer(attributes):
    inputs = {"x": texts("A naïve cat, a dog.", "", "one\ntwo")}
    model = one_node("Tokenizer", inputs, domain="com.microsoft", pad_value="#", **attributes)
    same_as_ort(model, inputs, {"x": texts("", "")})


@pytest.mark.parametrize(
    ("source", "host_steps"),
    [("Identity(x)", []), ("Transpose(x)", ["host_strings.tokenize"])],
    ids=["an input", "a computed tensor"],
)
def test_changing_case_and_tokenizing_take_one_host_step_or_none(source, host_steps):
    settings = 'tokenexp = "[a-z]+", mincharnum = 1, mark = 0, pad_value = "#"'
    model = build(
        f"""(string[N,M] x) => (string[A,B] y, string[A,C] z) {{
            moved = {source}
            flat = Reshape(moved, rest)
            lower = StringNormalizer <case_change_action = "LOWER", locale = "C.UTF-8"> (flat)
            y = com.microsoft.Tokenizer <{settings}> (lower)
            z = com.microsoft.Tokenizer <{settings}> (flat)
        }}""",
        {"rest": [-1]},
    )
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    inputs = {"x": texts(["A Cat, a DOG", ""], ["one\nTwo", "Größe #"])}
    same_as_ort(model, inputs, {"x": texts(["Alone"])})
    steps = Native(model).program.profile(request(inputs), 1)
    assert [step.kernel for step in steps if step.kernel.startswith("host")] == host_steps * 2


def test_an_expression_that_engines_read_differently_is_refused():
    settings = {"tokenexp": "a|ab", "mincharnum": 1, "mark": 0, "pad_value": "#"}
    with pytest.raises(UnsupportedError, match="more than one way"):
        Native(one_node("Tokenizer", {"x": WORDS}, domain="com.microsoft", **settings))


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_counting_grams_of_strings(mode):
    tokens = np.random.default_rng(0).choice(texts("a", "b", "c", "other"), (5, 14))
    model = one_node(
        "TfIdfVectorizer",
        {"x": tokens},
        domain="",
        mode=mode,
        min_gram_length=1,
        max_gram_length=3,
        max_skip_count=1,
        pool_strings=list("ab" + "abcaba" + "abcaaa"),
        ngram_counts=[0, 2, 8],
        ngram_indexes=range(7),
        weights=normal(7).tolist(),
    )
    model.graph.input[0].CopyFrom(
        helper.make_tensor_value_info("x", TensorProto.STRING, ["N", "L"])
    )
    same_as_ort(model, {"x": tokens}, {"x": tokens[:, :2].copy()})
