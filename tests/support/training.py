"""Models that scikit-learn, XGBoost and LightGBM train, as their converters write them."""

import numpy as np


def table(rows, features, classes=2, seed=0):
    """Features and targets with interactions. Without classes, the targets are numbers."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, features)).astype(np.float32)
    score = x @ rng.normal(size=features) + 2 * x[:, 0] * x[:, 1] + rng.normal(size=rows)
    if not classes:
        return x, score
    return x, np.searchsorted(np.quantile(score, np.arange(1, classes) / classes), score)


def converted(model, example, **options):
    """The ONNX model of a trained one, whose input is "X" or the columns of a data frame."""
    library = type(model).__module__.partition(".")[0]
    if library == "sklearn":
        from skl2onnx import to_onnx

        return to_onnx(model, example[:1], target_opset={"": 18, "ai.onnx.ml": 3}, **options)
    import onnxmltools
    from onnxmltools.convert.common.data_types import FloatTensorType

    convert = onnxmltools.convert_xgboost if library == "xgboost" else onnxmltools.convert_lightgbm
    inputs = [("X", FloatTensorType([None, example.shape[1]]))]
    return convert(model, initial_types=inputs, **options)
