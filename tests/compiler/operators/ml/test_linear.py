"""Linear models and support vector machines."""

import pytest

from tests.support.models import normal
from tests.support.tabular import node_agrees

pytestmark = pytest.mark.usefixtures("guard_pages")

X = {"x": normal(23, 4)}
BOTH = ("label", "scores")


def floats(count, seed=1):
    return normal(count, seed=seed).tolist()


@pytest.mark.parametrize(("targets", "transform"), [(1, "NONE"), (1, "LOGISTIC"), (3, "SOFTMAX")])
def test_linear_regressor(targets, transform):
    weights = {"coefficients": floats(4 * targets), "intercepts": floats(targets)}
    node_agrees("LinearRegressor", X, targets=targets, post_transform=transform, **weights)


@pytest.mark.parametrize(("scores", "classes"), [(1, 2), (2, 2), (5, 5)])
def test_linear_classifier(scores, classes):
    node_agrees(
        "LinearClassifier",
        {"x": (X["x"] * 3).astype("i8")},
        BOTH,
        coefficients=floats(4 * scores),
        intercepts=floats(scores),
        classlabels_strings=list("abcde"[:classes]),
        post_transform="LOGISTIC",
    )


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
def test_svm_regressor(kernel):
    vectors = {"n_supports": 19, "support_vectors": floats(76), "coefficients": floats(19, 2)}
    settings = {"kernel_type": kernel, "kernel_params": [0.2, 0.5, 4.0], "rho": [0.3]}
    node_agrees("SVMRegressor", X, one_class=int(kernel == "LINEAR"), **vectors, **settings)


@pytest.mark.parametrize("probabilities", [False, True])
@pytest.mark.parametrize("counts", [[3, 4], [3, 1, 4, 2]])
def test_svm_classifier(counts, probabilities):
    pairs = len(counts) * (len(counts) - 1) // 2
    platt = {"prob_a": floats(pairs, 4), "prob_b": floats(pairs, 5)} if probabilities else {}
    node_agrees(
        "SVMClassifier",
        X,
        BOTH,
        vectors_per_class=counts,
        support_vectors=floats(4 * sum(counts)),
        coefficients=floats((len(counts) - 1) * sum(counts), 2),
        rho=[value / 10 for value in floats(pairs, 3)],
        kernel_type="RBF",
        kernel_params=[0.2, 0.0, 3.0],
        classlabels_ints=[9, 7, 5, 3][: len(counts)],
        **platt,
    )


def test_svm_classifier_without_vectors():
    weights = {"coefficients": floats(12), "rho": [0.1], "kernel_params": [0.0] * 3}
    node_agrees("SVMClassifier", X, BOTH, classlabels_ints=[5, 6, 7], **weights)
