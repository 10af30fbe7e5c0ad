"""Translates the formats of layers between a cleaned-up model's nodes and the source model's.

A .kiln file outlives the release that wrote it, and a later release may rewrite the graph in other
ways. So the file names only nodes of the source model. Only the child imports this module.
"""

import onnx_ir as ir

from onnxkiln.base.formats import Format, Formats
from onnxkiln.graph.nodes import source_names


class Layers:
    """The nodes of a cleaned-up model. Where two formats meet in one node, float32 wins."""

    def __init__(self, model: ir.Model) -> None:
        self._sources = {str(node.name): source_names(node) for node in model.graph.all_nodes()}

    def from_source(self, stored: Formats | None) -> Formats:
        stored = stored or {}
        pairs = [(node, name) for node, names in self._sources.items() for name in names]
        return _merged([(node, stored[name]) for node, name in pairs if name in stored])

    def to_source(self, formats: Formats) -> Formats:
        pairs = [(node, name) for node in formats for name in self._sources.get(node, ())]
        return _merged([(name, formats[node]) for node, name in pairs])


def _merged(pairs: list[tuple[str, Format]]) -> Formats:
    return dict(sorted(pairs, key=lambda pair: (pair[1] is Format.F32, pair[0])))
