"""What skl2onnx and onnxmltools write runs natively, and agrees with ORT and with its library."""

import importlib

import numpy as np
import pytest

import onnxkiln
from onnxkiln.check.inputs.search import generate_inputs
from onnxkiln.graph.analysis.rows import rows_dependent
from onnxkiln.graph.io.read import read_model
from tests.support.models import assert_close, ort_answer, save
from tests.support.servers import serving
from tests.support.tabular import as_tensors, same_as_ort
from tests.support.training import converted, table

pytestmark = [pytest.mark.system, pytest.mark.filterwarnings("ignore")]

FEW = {"n_estimators": 12}
XGB, LGBM = FEW | {"n_jobs": 1}, FEW | {"n_jobs": 1, "verbose": -1}


def estimator(name, **settings):
    module, _, kind = name.rpartition(".")
    module = module if module in ("xgboost", "lightgbm") else f"sklearn.{module}"
    made = getattr(importlib.import_module(module), kind)(**settings)
    return made.set_params(random_state=0) if "random_state" in made.get_params() else made


def predicts_alike(trained, x, answer, tolerance=1e-4):
    first, *rest = (y for name, y in as_tensors(answer).items() if not name.endswith(" keys"))
    if rest:
        np.testing.assert_array_equal(first.ravel(), trained.predict(x))
        if hasattr(trained, "predict_proba"):
            np.testing.assert_allclose(rest[0], trained.predict_proba(x), atol=tolerance)
    else:
        expected = trained.predict(x)
        np.testing.assert_allclose(first.reshape(expected.shape), expected, atol=tolerance * 10)


def on_thresholds(x, model):
    """Rows in which every feature has a value that some node tests."""
    (node,) = (node for node in model.graph.node if node.op_type.startswith("Tree"))
    lists = {each.name: np.array(each.floats or each.ints) for each in node.attribute}
    rng, edge = np.random.default_rng(0), x.copy()
    for feature in range(x.shape[1]):
        values = lists["nodes_values"][lists["nodes_featureids"] == feature]
        edge[:, feature] = rng.choice(values[np.abs(values) < 1e30], len(x))
    return edge


@pytest.mark.parametrize(
    ("name", "classes", "settings"),
    [
        ("ensemble.RandomForestClassifier", 2, {"n_estimators": 11, "min_samples_leaf": 3}),
        ("ensemble.ExtraTreesClassifier", 12, FEW | {"min_samples_leaf": 4}),
        ("ensemble.RandomForestRegressor", 0, FEW),
        ("xgboost.XGBClassifier", 2, XGB),
        ("xgboost.XGBClassifier", 11, XGB),
        ("xgboost.XGBRegressor", 0, XGB),
        ("lightgbm.LGBMClassifier", 2, LGBM),
        ("lightgbm.LGBMClassifier", 4, LGBM),
        ("lightgbm.LGBMRegressor", 0, LGBM),
    ],
)
def test_trees_with_missing_values_and_values_on_thresholds(name, classes, settings):
    x, y = table(600, 6, classes)
    gaps = np.where(np.random.default_rng(0).random(x.shape) < 0.1, np.nan, x)
    x = x if name.startswith("ensemble") else gaps  # skl2onnx does not write where NaN goes.
    trained = estimator(name, **settings).fit(x, y)
    model = converted(trained, x)
    edge = on_thresholds(x, model)
    native = same_as_ort(model, {"X": gaps}, {"X": x[:1]}, {"X": edge})
    assert not [kernel for kernel in native.kernels({"X": x}) if kernel == "host"]
    predicts_alike(trained, x, native.run({"X": x}))
    if not name.startswith(
        "lightgbm"
    ):  # Its thresholds are float64, and the converter rounds them.
        predicts_alike(trained, edge, native.run({"X": edge}))


@pytest.mark.parametrize(
    ("name", "classes", "settings"),
    [
        ("tree.DecisionTreeClassifier", 3, {}),
        ("ensemble.GradientBoostingClassifier", 2, FEW),
        ("ensemble.GradientBoostingClassifier", 3, FEW),
        ("ensemble.AdaBoostClassifier", 3, {"n_estimators": 4}),
        ("linear_model.LogisticRegression", 2, {}),
        ("linear_model.LogisticRegression", 5, {}),
        ("linear_model.Ridge", 0, {}),
        ("svm.LinearSVC", 3, {}),
        ("svm.SVR", 0, {}),
        ("svm.SVC", 2, {"kernel": "poly"}),
        ("svm.SVC", 4, {"probability": True}),
    ],
)
def test_other_estimators_with_string_labels(name, classes, settings):
    x, y = table(200, 6, classes)
    trained = estimator(name, **settings).fit(x, np.array(list("vwxyz"))[y] if classes else y)
    native = same_as_ort(converted(trained, x), {"X": x}, {"X": x[:1]}, tolerance=1e-4)
    predicts_alike(trained, x, native.run({"X": x}), 1e-3)


def test_float64():
    x, y = table(300, 6, 3)
    x = x.astype(np.float64)
    trained = estimator("ensemble.RandomForestClassifier", **FEW, min_samples_leaf=5).fit(x, y)
    predicts_alike(trained, x, same_as_ort(converted(trained, x), {"X": x}).run({"X": x}))


@pytest.mark.parametrize("library", ["lightgbm", "xgboost"])
def test_categorical_splits(library):
    x, y = table(2000, 4, 0)
    x[:, 0] = np.random.default_rng(0).integers(40, size=len(x))
    y += 5 * np.sin(x[:, 0] ** 2)
    if library == "lightgbm":
        trained = estimator("lightgbm.LGBMRegressor", **LGBM, num_leaves=8, min_data_per_group=5)
        trained.fit(x, y, categorical_feature=[0])
    else:
        kinds = {"feature_types": list("cqqq"), "enable_categorical": True, "max_depth": 3}
        trained = estimator("xgboost.XGBRegressor", **XGB, **kinds).fit(x, y)
    model = converted(trained, x)
    assert b"BRANCH_EQ" in model.SerializeToString()
    x[:50, 0] = [np.nan, 77] * 25
    predicts_alike(trained, x[50:], same_as_ort(model, {"X": x}).run({"X": x[50:]}))


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    """Numbers with gaps, two categories and a text, as a file, with its inputs and its source."""
    import pandas as pd
    from sklearn.pipeline import make_pipeline

    (x, y), rng = table(300, 2, 3), np.random.default_rng(0)
    x[::7, 0] = np.nan
    words = np.array(["Good", "bad", "fine", "very", "not", "product", "late"])
    columns = {
        "age": x[:, 0],
        "price": x[:, 1],
        "city": rng.choice(["Oslo", "Köln", "Lima"], len(x)).astype(object),
        "size": rng.choice([10, 20, 500], len(x)),
        "plan": rng.choice(["free", "paid"], len(x)).astype(object),
        "review": np.array([" ".join(rng.choice(words, 2 + k)) + "!" for k in y], object),
    }
    frame = pd.DataFrame(
        {name: pd.Series(cells, dtype=cells.dtype) for name, cells in columns.items()}
    )
    numbers = make_pipeline(
        estimator("impute.SimpleImputer"), estimator("preprocessing.StandardScaler")
    )
    parts = [
        ("numbers", numbers, ["age", "price"]),
        ("categories", estimator("preprocessing.OneHotEncoder"), ["city", "plan"]),
        ("sizes", estimator("preprocessing.OrdinalEncoder"), ["size"]),
        (
            "text",
            estimator(
                "feature_extraction.text.TfidfVectorizer", ngram_range=(1, 2), lowercase=False
            ),
            "review",
        ),
    ]
    trained = make_pipeline(
        estimator("compose.ColumnTransformer", transformers=parts),
        estimator("linear_model.LogisticRegression"),
    ).fit(frame, np.array(["low", "mid", "top"])[y])
    options = {type(parts[-1][1]): {"locale": "C"}}
    path = save(converted(trained, frame, options=options), tmp_path_factory.mktemp("pipeline"))
    return path, {name: cells[:, None] for name, cells in columns.items()}, trained, frame


def test_a_column_transformer_loads_natively_and_passes_its_check(pipeline):
    path, inputs, trained, frame = pipeline
    with onnxkiln.load(path, target="native") as session:
        assert session.report.check.status == "passed"
        answer = session.run(inputs)
        with pytest.raises(onnxkiln.InputError, match="no known category"):
            session.run(inputs | {"city": np.full_like(inputs["city"], "Atlantis")})
    assert_close(as_tensors(answer), as_tensors(ort_answer(path, inputs)))
    predicts_alike(trained, frame, answer)


def test_generated_inputs_use_the_categories_and_the_vocabulary(pipeline):
    (inputs, _) = generate_inputs(read_model(pipeline[0]))
    assert set(inputs["city"].flat) <= {"Oslo", "Köln", "Lima"}
    assert set(inputs["size"].flat) <= {10, 20, 500}
    assert all(
        len(set(text.split()) & {"Good", "bad", "fine", "very", "not", "product", "late"})
        for text in inputs["review"].flat
    )


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    x, y = table(3000, 12, 3)
    trained = estimator("ensemble.RandomForestClassifier", **FEW, max_depth=5)
    trained.fit(x, np.array(["a", "b", "c"])[y])
    return save(converted(trained, x), tmp_path_factory.mktemp("forest")), x, trained


@pytest.mark.parametrize("target", ["native", "ort"])
def test_maps_go_through_the_batcher(classifier, target):
    path, x, trained = classifier
    assert rows_dependent(read_model(path)) is None
    with onnxkiln.load(path, target=target) as session, onnxkiln.Batcher(session) as batcher:
        parts = [x[:1], x[1:3], x, x[3:4]]
        for part, future in [(part, batcher.submit({"X": part})) for part in parts]:
            predicts_alike(trained, part, future.result())


def test_maps_go_through_the_server(classifier):
    path, x, trained = classifier
    entry = {"name": "X", "datatype": "FP32", "shape": [2, 12], "data": x[:2].tolist()}
    with serving(path, "--target", "native") as server:
        _, answer = server.ask("/v2/models/model/infer", {"inputs": [entry]})
    labels, chances = answer["outputs"]
    assert labels["data"] == trained.predict(x[:2]).tolist()
    assert (chances["shape"], chances["parameters"]) == ([2, 3], {"keys": '["a", "b", "c"]'})
    np.testing.assert_allclose(chances["data"], trained.predict_proba(x[:2]).ravel(), atol=1e-5)


def test_maps_go_through_the_ray_actor(classifier):
    import pyarrow as pa

    from onnxkiln.serving.ray import ModelActor

    path, x, trained = classifier
    actor = ModelActor(path, target="native")
    batch = pa.table({"X": [*x[:3].tolist(), None]})
    result = actor(batch)
    assert actor(batch[:0]).schema == result.schema
    actor.close()
    assert result["output_label"].to_pylist() == [*trained.predict(x[:3]), None]
    *chances, failed = result["output_probability"].to_pylist()
    assert (failed, [key for key, _ in chances[0]]) == (None, ["a", "b", "c"])
    values = [[value for _, value in row] for row in chances]
    np.testing.assert_allclose(values, trained.predict_proba(x[:3]), atol=1e-5)
