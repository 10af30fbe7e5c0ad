import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from onnxkiln import UnsupportedError
from onnxkiln.check.baseline import Baseline
from onnxkiln.graph.io.read import read_model
from tests.support.models import build, ort_answer
from tests.support.native import Native
from tests.support.tabular import one_node

TEXTS = [
    "The cat",
    "",
    "  two  spaces ",
    "a,b,,c,",
    "\ttab\tbed",
    "İZMİR ᾳ",
    "THE",
    "Straße ΟΔΟΣ",
    " ",
    "a1\n",
]


def model(body, outputs="string[] y"):
    return build(f"(string[N] x) => ({outputs}) {{ {body} }}", opset=20)


def assert_agrees(source, *lists):
    native = Native(source)
    for texts in lists:
        inputs = {"x": np.array(texts, object)}
        got, want = native.run(inputs), ort_answer(source, inputs)
        assert {n: x.tolist() for n, x in got.items()} == {n: x.tolist() for n, x in want.items()}


@pytest.mark.parametrize("delimiter", ["", ",", "  "])
@pytest.mark.parametrize("most", ["", ", maxsplit = 0", ", maxsplit = 1"])
def test_split(delimiter, most):
    body = f'y, n = StringSplit <delimiter = "{delimiter}"{most}> (x)'
    # ONNX Runtime takes only spaces for whitespace.
    texts = TEXTS if delimiter else [text.replace("\t", " ").replace("\n", " ") for text in TEXTS]
    assert_agrees(model(body, "string[] y, int64[] n"), texts, [""], [])


def test_any_whitespace_splits_words():
    source = model("y, n = StringSplit(x)", "string[] y, int64[] n")
    inputs = {"x": np.array([" red\tgreen\r\nblue\n", "a\u2003b"], object)}
    found, expected = Native(source).run(inputs), ReferenceEvaluator(source).run(None, inputs)
    assert [x.tolist() for x in found.values()] == [x.tolist() for x in expected]
    check = Baseline(read_model(source), samples=[inputs]).judge(Native(source).run)
    assert check.status == "passed"


def test_a_token_pattern_may_ask_for_unicode():
    pattern, inputs = r"(?u)\b\w\w+\b", {"x": np.array(["Straße, ΟΔΟΣ a b2"], object)}
    settings = {"mark": 0, "mincharnum": 1, "pad_value": "#", "tokenexp": pattern}
    source = one_node("Tokenizer", inputs, domain="com.microsoft", **settings)
    assert Native(source).run(inputs)["y"].tolist() == [["Straße", "ΟΔΟΣ", "b2"]]


@pytest.mark.parametrize(
    "settings",
    [
        'case_change_action = "LOWER"',
        'case_change_action = "UPPER", stopwords = ["the", "été"]',
        'is_case_sensitive = 1, stopwords = ["the", ""]',
    ],
)
@pytest.mark.parametrize("locale", ["C.UTF-8", "C"])
def test_normalizer(settings, locale):
    body = f'y = StringNormalizer <{settings}, locale = "{locale}"> (x)'
    assert_agrees(model(body), TEXTS, ["the"], ["Été", "été"])


def test_concatenation_broadcasts():
    body = "a = Constant <value_ints = [1]> () c = Unsqueeze(x, a) y = StringConcat(x, c)"
    assert_agrees(model(body), TEXTS, ["one"])


@pytest.mark.parametrize(
    "pattern", [r"\\w+ \\w+", "(a|b|c|,)*", ".*", "^a1$", r"a1$\\s", r"\\S*[$]?"]
)
def test_full_match(pattern):
    assert_agrees(model(f'y = RegexFullMatch <pattern = "{pattern}"> (x)', "bool[] y"), TEXTS)


@pytest.mark.parametrize(
    "pattern", ["[[:alpha:]]+", r"\\pL+", "(?i)the", "(?u)a", "a{99999999999}"]
)
def test_a_pattern_that_python_would_misread_is_refused(pattern):
    with pytest.raises(UnsupportedError, match="pattern"):
        Native(model(f'y = RegexFullMatch <pattern = "{pattern}"> (x)', "bool[] y"))
