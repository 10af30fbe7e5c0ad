"""Scaling, imputing, choosing and joining numeric features."""

import math
from collections.abc import Sequence

from onnxkiln.base.errors import ModelError
from onnxkiln.base.specs import DType
from onnxkiln.compiler.lowering.operators.indexing import gather
from onnxkiln.compiler.lowering.operators.ml.scores import as_rows, lowers_ml
from onnxkiln.compiler.lowering.types import of_kind
from onnxkiln.compiler.tensor.core import Tensor, constant
from onnxkiln.compiler.tensor.expr import FLOAT32, FLOAT64, Op
from onnxkiln.compiler.tensor.maths import cast, equal, is_nan, reduce, sqrt, where
from onnxkiln.compiler.tensor.movement import concat, pad, reshape, unsqueeze
from onnxkiln.compiler.tensor.scope import guards
from onnxkiln.sizes import dims
from onnxkiln.sizes.guards import ShapeError


def _per_feature(x: Tensor, values: Sequence[float], dtype: DType, name: str) -> Tensor:
    """One value for all features, or one for each."""
    if not values or not x.rank:
        raise ModelError(f"it needs {name}, and an input of rank 1 or more")
    if len(values) > 1:
        guards().equal(len(values), x.shape[-1], f"it has {{}} {name} for {{}} features")
    return constant(values, dtype)


@lowers_ml("Scaler")
def scaler(x: Tensor, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Tensor:
    x = x if x.dtype == FLOAT64 else cast(of_kind(x, "fiu"), FLOAT32)
    centred = x - _per_feature(x, offset, x.dtype, "offsets")
    return cast(centred * _per_feature(x, scale, x.dtype, "scales"), FLOAT32)


@lowers_ml("Normalizer")
def normalizer(x: Tensor, *, norm: str = "MAX") -> Tensor:
    rows = cast(as_rows(x), FLOAT32)
    match norm:
        case "MAX":
            divisor = reduce(Op.MAX, where(is_nan(rows), -math.inf, rows), [1])
        case "L1":
            divisor = reduce(Op.ADD, abs(rows), [1])
        case "L2":
            divisor = sqrt(reduce(Op.ADD, rows * rows, [1]))
        case _:
            raise ModelError(f'norm is "{norm}", not MAX, L1 or L2')
    return reshape(rows / where(equal(divisor, 0), 1, divisor), x.shape)


@lowers_ml("Imputer")
def imputer(
    x: Tensor,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Tensor:
    if of_kind(x, "fi").dtype.kind == "i":
        missing = equal(x, replaced_value_int64)
        return where(missing, _per_feature(x, imputed_value_int64s, x.dtype, "values"), x)
    missing = is_nan(x) if math.isnan(replaced_value_float) else equal(x, replaced_value_float)
    return where(missing, _per_feature(x, imputed_value_floats, x.dtype, "values"), x)


@lowers_ml("Binarizer")
def binarizer(x: Tensor, *, threshold: float = 0.0) -> Tensor:
    exact = x if of_kind(x, "fi").dtype.kind == "f" else cast(x, FLOAT64)
    return cast(exact > threshold, x.dtype)


@lowers_ml("ArrayFeatureExtractor")
def array_feature_extractor(x: Tensor, indices: Tensor) -> Tensor:
    if not x.rank:
        raise ShapeError("the input must have rank 1 or more")
    x = unsqueeze(x, 0) if x.rank == 1 else x
    return gather(x, reshape(indices, [indices.size]), axis=-1)


@lowers_ml("FeatureVectorizer")
def feature_vectorizer(*inputs: Tensor, inputdimensions: Sequence[int]) -> Tensor:
    """Each input is cut, or filled up with zeros, to its stated width."""
    if len(inputs) != len(inputdimensions) or not all(x.rank for x in inputs):
        raise ModelError("each input needs a dimension, and a rank of 1 or more")
    parts = []
    for x, width in zip(inputs, inputdimensions, strict=True):
        shape = (1, x.size) if x.rank == 1 else (x.shape[0], dims.product(x.shape[1:]))
        flat = cast(reshape(of_kind(x, "fi"), shape), FLOAT32)
        parts.append(pad(flat, [(0, 0), (0, width - shape[1])]))
    return concat(parts, 1)
