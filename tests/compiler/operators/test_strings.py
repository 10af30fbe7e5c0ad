import numpy as np
import pytest

from onnxkiln import UnsupportedError
from tests.support.models import build, ort_answer
from tests.support.native import Native

TEXTS = [
    "The cat",
    "",
    "  two  spaces ",
    "a,b,,c,",
    "\ttab\tbed",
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
    assert_agrees(model(body, "string[] y, int64[] n"), TEXTS, [""], [])


@pytest.mark.parametrize(
    "settings",
    [
        'case_change_action = "LOWER"',
        'case_change_action = "UPPER", stopwords = ["the"]',
        'is_case_sensitive = 1, stopwords = ["the", ""]',
    ],
)
def test_normalizer(settings):
    body = f'y = StringNormalizer <{settings}, locale = "C.UTF-8"> (x)'
    assert_agrees(model(body), TEXTS, ["the"])


def test_concatenation_broadcasts():
    body = "a = Constant <value_ints = [1]> () c = Unsqueeze(x, a) y = StringConcat(x, c)"
    assert_agrees(model(body), TEXTS, ["one"])


@pytest.mark.parametrize(
    "pattern", [r"\\w+ \\w+", "(a|b|c|,)*", ".*", "^a1$", r"a1$\\s", r"\\S*[$]?"]
)
def test_full_match(pattern):
    assert_agrees(model(f'y = RegexFullMatch <pattern = "{pattern}"> (x)', "bool[] y"), TEXTS)


@pytest.mark.parametrize("pattern", ["[[:alpha:]]+", r"\\pL+", "(?i)the"])
def test_a_pattern_that_python_would_misread_is_refused(pattern):
    with pytest.raises(UnsupportedError, match="pattern"):
        Native(model(f'y = RegexFullMatch <pattern = "{pattern}"> (x)', "bool[] y"))
