"""Categories, labels and maps."""

from collections.abc import Sequence

import numpy as np

from onnxkiln.base.errors import ModelError, UnsupportedError
from onnxkiln.base.specs import Array
from onnxkiln.compiler.lowering.operators.ml.scores import as_rows, lowers_ml, table_of
from onnxkiln.compiler.tensor.control import host
from onnxkiln.compiler.tensor.core import Tensor
from onnxkiln.compiler.tensor.evaluate import value
from onnxkiln.compiler.tensor.expr import FLOAT32, INT64, STRING, Op
from onnxkiln.compiler.tensor.maths import cast, equal, minimum, positions, reduce, where
from onnxkiln.compiler.tensor.movement import full, squeeze, take, unsqueeze, with_shape
from onnxkiln.compiler.tensor.operations import Assembly, Piece
from onnxkiln.compiler.tensor.scope import guards
from onnxkiln.compiler.tensor.sizes import size
from onnxkiln.compiler.tensor.strings import Map, Maps, convert, string_numbers
from onnxkiln.compiler.tensor.tables import find, pick


def _translated(x: Tensor, keys: Array, values: Array, default: Array) -> Tensor:
    if len(keys) != len(values):
        raise ModelError(f"it has {len(keys)} keys, but {len(values)} values")
    return pick(np.append(values, default.astype(values.dtype)), find(x, keys))


@lowers_ml("CategoryMapper")
def category_mapper(
    x: Tensor,
    *,
    cats_int64s: Sequence[int],
    cats_strings: Sequence[str],
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Tensor:
    integers, strings = np.array(cats_int64s, INT64), string_numbers(cats_strings)
    if x.dtype == STRING:
        return _translated(x, strings, integers, np.array(default_int64))
    return _translated(x, integers, strings, string_numbers(default_string))


@lowers_ml("LabelEncoder")
def label_encoder_by_place(
    x: Tensor,
    *,
    classes_strings: Sequence[str],
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Tensor:
    return category_mapper(
        x,
        cats_int64s=range(len(classes_strings)),
        cats_strings=classes_strings,
        default_int64=default_int64,
        default_string=default_string,
    )


@lowers_ml("LabelEncoder", since=2)
def label_encoder(
    x: Tensor,
    *,
    keys_floats: Sequence[float] = (),
    keys_int64s: Sequence[int] = (),
    keys_strings: Sequence[str] = (),
    keys_tensor: Tensor | None = None,
    values_floats: Sequence[float] = (),
    values_int64s: Sequence[int] = (),
    values_strings: Sequence[str] = (),
    values_tensor: Tensor | None = None,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "_Unused",
    default_tensor: Tensor | None = None,
) -> Tensor:
    keys = _one_list(keys_floats, keys_int64s, keys_strings, keys_tensor)
    values = _one_list(values_floats, values_int64s, values_strings, values_tensor)
    if default_tensor is not None:
        if (default_tensor.dtype, default_tensor.size) != (values.dtype, 1):
            raise ModelError("default_tensor must be one value of the values' type")
        default = value(default_tensor)
    elif values.dtype == STRING:
        default = string_numbers(default_string)
    else:
        default = np.array(default_float if values.dtype.kind == "f" else default_int64)
    return _translated(x, keys, values, default)


def _one_list(
    floats: Sequence[float], integers: Sequence[int], strings: Sequence[str], tensor: Tensor | None
) -> Array:
    if tensor is not None:
        return value(tensor).ravel()
    return np.array(floats, FLOAT32) if floats else table_of(integers, strings, "keys and values")


@lowers_ml("OneHotEncoder")
def one_hot_encoder(
    x: Tensor, *, cats_int64s: Sequence[int] = (), cats_strings: Sequence[str] = (), zeros: int = 1
) -> Tensor:
    categories = table_of(cats_int64s, cats_strings, "categories")
    places = find(x if x.dtype == STRING else cast(x, INT64), categories)
    if not zeros:
        unknown = size(reduce(Op.ADD, cast(equal(places, len(categories)), INT64), range(x.rank)))
        guards().ordered(unknown, 0, "the input has values of no known category: {0} of them")
    shape = (*x.shape, len(categories))
    return cast(equal(unsqueeze(places, -1), positions(shape, -1)), FLOAT32)


@lowers_ml("DictVectorizer")
def dict_vectorizer(
    x: Tensor, *, int64_vocabulary: Sequence[int] = (), string_vocabulary: Sequence[str] = ()
) -> Tensor:
    vocabulary, x = table_of(int64_vocabulary, string_vocabulary, "a vocabulary's keys"), _map(x)
    if len(np.unique(vocabulary)) < len(vocabulary):
        raise UnsupportedError("its vocabulary has a key twice")
    blank = full([len(vocabulary) + 1], 0, x.dtype)  # The number of the empty string is 0 too.
    return _scattered(x.values, find(x.keys, vocabulary), blank)


@lowers_ml("CastMap")
def cast_map(
    x: Tensor, *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1
) -> Tensor:
    dtype = {"TO_FLOAT": FLOAT32, "TO_INT64": INT64, "TO_STRING": STRING}.get(cast_to)
    if dtype is None or map_form not in ("DENSE", "SPARSE") or max_map < 1:
        raise ModelError("its cast_to or map_form is unknown, or its max_map is not positive")
    keys, values = _map(x).keys, _map(x).values
    if dtype == STRING != values.dtype:  # With six decimals, unlike Cast.
        (values,) = host("strings.to_strings", [values], [(STRING, values.shape)], form="f")
    values = convert(values, dtype)
    if map_form == "DENSE":
        earlier = cast(unsqueeze(keys, 0) < unsqueeze(keys, 1), INT64)
        places, width = squeeze(reduce(Op.ADD, earlier, [1]), 1), keys.shape[0]
    else:
        places, width = where(keys < 0, max_map, minimum(keys, max_map)), max_map
    blank = string_numbers("0.f").item() if dtype == STRING else 0
    return _scattered(values, places, full([width + 1], blank, dtype))


def _map(x: Tensor) -> Map:
    if not isinstance(x, Map):
        raise UnsupportedError("its map must be an input of the model")
    return x


def _scattered(values: Tensor, places: Tensor, blank: Tensor) -> Tensor:
    """One row: `blank` with the values at their places, less its last element."""
    pieces = [
        Piece(blank, lambda index: index),
        Piece(values, lambda index: [places.at(index).lookup], Op.REPLACE),
    ]
    row = Assembly(blank.dtype, blank.shape, pieces, None)
    return unsqueeze(take(row, 0, 0, blank.shape[0] - 1), 0)


@lowers_ml("ZipMap")
def zip_map(
    x: Tensor, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()
) -> Tensor:
    count, rows = len(table_of(classlabels_int64s, classlabels_strings)), as_rows(x)
    matrix = with_shape(rows, (rows.shape[0], count), "the scores")
    return Maps(matrix, classlabels_int64s or classlabels_strings)
