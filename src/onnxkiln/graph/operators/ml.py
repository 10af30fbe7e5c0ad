"""The operators of `ai.onnx.ml`, and those that turn text into features."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxkiln.graph.fact import Fact, need, unknown_size
from onnxkiln.graph.operators.record import AxisMap, Operator, define, record
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim

DOMAIN = "ai.onnx.ml"
_FLOAT, _INT64, _STRING = ir.DataType.FLOAT, ir.DataType.INT64, ir.DataType.STRING


class Tabular(Operator):
    """It works on each row of a table by itself. A vector is one row."""

    approximated = True

    def known_values(self) -> Mapping[int | None, Sequence[Any]]:
        """Its categories or thresholds, by column of its input. The key None means all."""
        return {}

    def axis_map(self, result: ir.Value, axis: int) -> AxisMap:
        need(self.x.rank == 2)
        return self.map_batch(result, axis, [0])

    @property
    def row_count(self) -> Dim:
        need(self.x.rank in (1, 2))
        return self.x.dims[0] if self.x.rank == 2 else 1

    def listed(self, *names: str) -> Sequence[Any]:
        """The values of the first of these attributes that is present, as a list."""
        for name in names:
            if (entry := self.node.attributes.get(name)) is None:
                continue
            if entry.type != ir.AttributeType.TENSOR:
                return list(entry.value)
            tensor = entry.as_tensor()
            if isinstance(tensor, ir.StringTensor):
                return [text.decode(errors="replace") for text in tensor.string_data()]
            return list(tensor.numpy().ravel())
        return ()


@record("Normalizer Scaler", DOMAIN)
class Scaler(Tabular):
    def results(self) -> list[Fact]:
        return [Fact(_FLOAT, self.x.shape)]


@record("Binarizer", DOMAIN)
class Binarizer(Tabular):
    def results(self) -> list[Fact]:
        return [Fact(self.x.dtype, self.x.shape)]


define("Imputer", Binarizer, DOMAIN, passes_columns=True)


@record("LinearRegressor SVMRegressor", DOMAIN)
class Regressor(Tabular):
    def results(self) -> list[Fact]:
        targets = self.attribute("n_targets") or self.attribute("targets", 1)
        dtype = self.x.dtype if self.node.op_type == "TreeEnsemble" else None
        return [Fact(dtype, (self.row_count, targets))]


@record("LinearClassifier SVMClassifier", DOMAIN)
class Classifier(Tabular):
    @property
    def labels(self) -> Sequence[Any]:
        return self.listed("classlabels_strings") or self.listed(
            "classlabels_ints", "classlabels_int64s"
        )

    def results(self) -> list[Fact]:
        label = _STRING if self.attribute("classlabels_strings") else _INT64
        return [Fact(label, (self.row_count,)), Fact(None, (self.row_count, unknown_size()))]


class Trees(Tabular):
    def known_values(self) -> Mapping[int | None, Sequence[Any]]:
        """Each threshold, and the next larger float32."""
        features = np.array(self.listed("nodes_featureids"))
        values = np.array(self.listed("nodes_values", "nodes_values_as_tensor", "nodes_splits"))
        if features.shape != values.shape:
            return {}
        usable = np.abs(values) < 1e30
        order = np.argsort(features[usable], kind="stable")
        features, values = features[usable][order], values[usable][order].astype(np.float32)
        columns, starts = np.unique(features, return_index=True)
        parts = map(np.unique, np.split(values, starts[1:]))
        return {
            column: [*part, *np.nextafter(part, np.inf)]
            for column, part in zip(columns.tolist(), parts, strict=False)
        }


@record("TreeEnsemble TreeEnsembleRegressor", DOMAIN)
class TreeRegressor(Trees, Regressor):
    pass


@record("TreeEnsembleClassifier", DOMAIN)
class TreeClassifier(Trees, Classifier):
    pass


@record("CategoryMapper LabelEncoder", DOMAIN)
class Encoder(Tabular):
    def results(self) -> list[Fact]:
        return [Fact(None, self.x.shape)]

    def axis_map(self, result: ir.Value, axis: int) -> AxisMap:
        source = axis + self.result.rank - self.x.rank  # One-hot encoding adds a last axis.
        need(source < 0)
        return AxisMap({0: source})

    def known_values(self) -> Mapping[int | None, Sequence[Any]]:
        keys = self.listed("keys_strings", "keys_int64s", "keys_floats", "keys_tensor")
        if self.node.op_type != "OneHotEncoder" and self.x.dtype != _STRING:
            return {None: keys or self.listed("cats_int64s") or range(len(self._strings()))}
        return {None: keys or self._strings() or self.listed("cats_int64s")}

    def _strings(self) -> Sequence[Any]:
        return self.listed("cats_strings", "classes_strings")


@record("OneHotEncoder", DOMAIN)
class OneHotEncoder(Encoder):
    def results(self) -> list[Fact]:
        return [Fact(_FLOAT, (*self.x.dims, len(self.known_values()[None])))]


@record("ArrayFeatureExtractor", DOMAIN, regroups=True)
class ArrayFeatureExtractor(Tabular):
    def results(self) -> list[Fact]:
        leading = self.x.dims[:-1] or (1,)
        return [Fact(self.x.dtype, (*leading, dims.product(self.fact(1).dims)))]

    def axis_map(self, result: ir.Value, axis: int) -> AxisMap:
        """The last axis is the flattened indices, which is how classifiers look up their labels."""
        need(axis < -1 or self.fact(1).rank)
        return AxisMap({0: axis} if axis < -1 else {1: -self.fact(1).rank})

    def picked_columns(self, count: int) -> Sequence[int] | None:
        return self.integers(1)


@record("FeatureVectorizer", DOMAIN)
class FeatureVectorizer(Tabular):
    def results(self) -> list[Fact]:
        return [Fact(_FLOAT, (self.row_count, sum(self.listed("inputdimensions"))))]

    def axis_map(self, result: ir.Value, axis: int) -> AxisMap:
        need(all(x and self.facts[x].rank > 1 for x in self.node.inputs))
        return self.map_batch(result, axis, range(len(self.inputs)))


@record("ZipMap", DOMAIN)
class ZipMap(Tabular):
    def results(self) -> list[Fact]:
        return [Fact(None, (self.row_count,))]


@record("CastMap DictVectorizer", DOMAIN)
class MapReader(Tabular):
    def results(self) -> list[Fact]:
        return [Fact(None, (1, len(self.known_values()[None]) or unknown_size()))]

    def known_values(self) -> Mapping[int | None, Sequence[Any]]:
        return {None: self.listed("string_vocabulary", "int64_vocabulary")}


@record("TfIdfVectorizer", sized_by_onnx=True, approximated=False)
class TfIdfVectorizer(Tabular):
    def known_values(self) -> Mapping[int | None, Sequence[Any]]:
        return {None: self.listed("pool_strings", "pool_int64s")}


define("Tokenizer", domain="com.microsoft", passes_columns=True, tokenizes=True)
