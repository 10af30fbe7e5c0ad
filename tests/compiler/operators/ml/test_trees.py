"""Tree ensembles of every shape and kind of test, in both layouts."""

import numpy as np
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

from onnxkiln.base.errors import InputError, ModelError
from tests.support.models import assert_close, ort_answer
from tests.support.native import ALL_CPUS, RUNNABLE_CPUS, Native
from tests.support.tabular import node_agrees, one_node, same_as_ort

pytestmark = pytest.mark.usefixtures("guard_pages")

ORDERED = ["LEQ", "LT", "GTE", "GT"]
EDGES = np.float32([-np.inf, -2, -1e-40, -0.0, 0.0, 1e-40, 0.5, 1, 2, 3, np.inf, np.nan])
FEATURES = 5
BOTH = ("label", "scores")


def rows(count, dtype=np.float32):
    """Values on the thresholds, and just beside them."""
    near = np.concatenate([EDGES, np.nextafter(EDGES, 9), np.nextafter(EDGES, -9)])
    return {"x": np.random.default_rng(count).choice(near, (count, FEATURES)).astype(dtype)}


def grown(trees, leaves, targets_of=lambda tree: [0], modes=ORDERED, kind="target", lowest=-1):
    """The attributes of random trees, each grown by splitting a random leaf."""
    rng, nodes, weights = np.random.default_rng(trees), [], []
    for tree in range(trees):
        own, ends = [None], [0]
        for _ in range(rng.integers(leaves // 2, leaves) if tree != 1 else 0):
            chosen = ends.pop(rng.integers(len(ends)))
            ends += [len(own), len(own) + 1]
            own[chosen] = (f"BRANCH_{rng.choice(modes)}", len(own), len(own) + 1)
            own += [None, None]
        for number, node in enumerate(own):
            test = int(rng.integers(FEATURES)), float(rng.choice(EDGES[:-1])), int(rng.integers(2))
            nodes.append((tree, number, *(node or ("LEAF", 0, 0)), *test))
            for target in () if node else targets_of(tree):
                weights.append((tree, number, target, rng.uniform(lowest, 1) / trees))
    names = "treeids nodeids modes truenodeids falsenodeids featureids values"
    names = [f"nodes_{name}" for name in [*names.split(), "missing_value_tracks_true"]]
    names += [f"{kind}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    columns = [*zip(*nodes, strict=True), *zip(*weights, strict=True)]
    return dict(zip(names, map(list, columns), strict=True))


def regressor(trees, targets=1, dtype=np.float32, **attributes):
    example = rows(1, dtype)
    return one_node("TreeEnsembleRegressor", example, n_targets=targets, **trees, **attributes)


def uses_masks(native):
    return any("ctlz" in text for text in native.compilation.kernels.values())


@pytest.mark.parametrize("cpu", RUNNABLE_CPUS)
@pytest.mark.parametrize(("trees", "leaves", "masks"), [(21, 20, True), (8, 900, False)])
def test_both_layouts_agree_on_thresholds_and_missing_values(cpu, trees, leaves, masks):
    model = regressor(grown(trees, leaves), base_values=[0.25])
    native = same_as_ort(model, *map(rows, (1, 3, 64, 203)), cpu=cpu)
    assert uses_masks(native) == masks
    assert native.run(rows(0))["y"].shape == (0, 1)

    x = rows(203)["x"]
    alone = [native.run({"x": row[None]}, threads=1)["y"][0] for row in x]
    np.testing.assert_array_equal(native.run({"x": x})["y"], alone)


def test_masks_of_several_words():
    assert uses_masks(same_as_ort(regressor(grown(8, 70)), rows(150), cpu=RUNNABLE_CPUS[-1]))


def test_the_kernel_compiles_for_arm():
    from io import BytesIO

    from onnxkiln.base.cpu import resolve_cpu
    from onnxkiln.compiler.build import compile_model
    from onnxkiln.graph.io.read import read_model

    model = read_model(regressor(grown(16, 8)))
    assert compile_model(model, BytesIO(), cpu=resolve_cpu(ALL_CPUS[-2])).weight_bytes > 0


@pytest.mark.parametrize("function", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize("targets_of", [lambda tree: [tree % 3], lambda tree: [tree % 2, 2]])
def test_aggregates_of_several_targets(function, targets_of):
    trees = grown(11, 12, targets_of)
    same_as_ort(regressor(trees, 4, aggregate_function=function), rows(2), rows(70))


@pytest.mark.parametrize("leaves", [6, 200])
def test_tests_of_equality(leaves):
    same_as_ort(regressor(grown(9, leaves, modes=["EQ", "EQ", "NEQ", "LT"])), rows(300))


def test_float64_tells_apart_what_float32_cannot():
    trees, rng = grown(9, 30), np.random.default_rng(0)
    x = rng.integers(-2, 4, (90, FEATURES)) + rng.integers(3, size=(90, FEATURES)) * 1e-12
    exact = np.array(trees.pop("nodes_values")) + 1e-12
    trees["nodes_values_as_tensor"] = numpy_helper.from_array(exact)
    same_as_ort(regressor(trees, dtype=np.float64), {"x": x})


def test_integer_features():
    trees = grown(5, 9, lambda _: range(3), kind="class") | {"classlabels_int64s": [1, 2, 3]}
    x = np.random.default_rng(0).integers(-2, 4, (90, FEATURES))
    node_agrees("TreeEnsembleClassifier", {"x": x}, BOTH, **trees)


def test_a_tree_too_large_for_short_distances():
    count = 2**17 - 1
    nodes, branches = np.arange(count), count // 2
    rng = np.random.default_rng(0)
    trees = {
        "nodes_treeids": [0] * count,
        "nodes_nodeids": nodes.tolist(),
        "nodes_modes": ["BRANCH_LEQ"] * branches + ["LEAF"] * (count - branches),
        "nodes_featureids": (nodes % FEATURES).tolist(),
        "nodes_values": rng.normal(size=count).tolist(),
        "nodes_truenodeids": ((2 * nodes + 1) * (nodes < branches)).tolist(),
        "nodes_falsenodeids": ((2 * nodes + 2) * (nodes < branches)).tolist(),
        "target_treeids": [0] * (count - branches),
        "target_nodeids": nodes[branches:].tolist(),
        "target_ids": [0] * (count - branches),
        "target_weights": rng.normal(size=count - branches).tolist(),
    }
    same_as_ort(regressor(trees), rows(100))


@pytest.mark.parametrize("transform", ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"])
def test_many_classes(transform):
    trees = grown(5, 9, lambda _: range(19), kind="class", lowest=0.1)
    labels = {"classlabels_strings": [f"class {n}" for n in range(21)]}
    tolerance = 1e-3 if transform == "PROBIT" else 1e-5  # Its formula cancels near 0.5.
    if transform == "PROBIT":
        labels["base_values"] = [0.01] * 21
    node_agrees(
        "TreeEnsembleClassifier",
        rows(40),
        BOTH,
        tolerance,
        post_transform=transform,
        **trees,
        **labels,
    )


@pytest.mark.parametrize("base", [{}, {"base_values": [0.1]}])
@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC"])
@pytest.mark.parametrize("lowest", [-1, 0])
def test_two_classes_from_one_score(lowest, transform, base):
    trees = grown(4, 9, kind="class", lowest=lowest) | {"classlabels_int64s": [4, 7]}
    model = one_node(
        "TreeEnsembleClassifier", rows(1), BOTH, post_transform=transform, **trees, **base
    )
    scores = ort_answer(model, rows(40))["scores"]
    expected = {"label": np.int64([4, 7])[scores.argmax(1)], "scores": scores}
    assert_close(Native(model).run(rows(40)), expected, 1e-5)


def newest(dtype=np.float32, **changes):
    """Two trees, with a set, and a node that is the child of two."""
    tensors = {
        "nodes_modes": np.uint8([6, 0, 4, 6]),
        "nodes_splits": np.array([0, 0.5, 2, 0], dtype),
        "membership_values": np.array([1, -2, 3, np.nan, 0.5, np.nan], dtype),
        "leaf_weights": np.array([1, 2, 4, 8, 16], dtype),
    }
    attributes = {
        "n_targets": 2,
        "tree_roots": [0, 3],
        "nodes_featureids": [0, 1, 2, 3],
        "nodes_truenodeids": [1, 2, 0, 3],
        "nodes_trueleafs": [0, 0, 1, 1],
        "nodes_falsenodeids": [2, 2, 1, 4],
        "nodes_falseleafs": [0, 1, 1, 1],
        "nodes_missing_value_tracks_true": [1, 0, 1, 0],
        "leaf_targetids": [0, 1, 0, 1, 1],
    } | {name: numpy_helper.from_array(array) for name, array in tensors.items()}
    return one_node("TreeEnsemble", rows(1, dtype), version=5, **attributes | changes)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_tree_ensemble_with_sets(dtype):
    inputs = rows(400, dtype)
    (expected,) = ReferenceEvaluator(newest(dtype)).run(None, inputs)
    assert_close(Native(newest(dtype)).run(inputs), {"y": expected})


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"nodes_truenodeids": [1, 0, 0, 3]}, "cycle"),
        ({"nodes_truenodeids": [1, 2, 5, 3]}, "does not exist"),
        ({"tree_roots": [4]}, "does not exist"),
        ({"leaf_targetids": [0, 1, 0, 1, 2]}, "outside the 2"),
        ({"nodes_featureids": [0, 1, -2, 3]}, "negative"),
        ({"nodes_featureids": [0, 1, 2]}, "unequal length"),
    ],
)
def test_a_damaged_ensemble_is_refused(changes, cause):
    with pytest.raises(ModelError, match=cause):
        Native(newest(**changes))


def test_too_few_features_are_an_error():
    model = newest()
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "features"
    with pytest.raises(InputError, match="need 4 features, but there are 3"):
        Native(model).run({"x": np.zeros((2, 3), np.float32)})
