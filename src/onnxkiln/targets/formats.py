"""Translates between the nodes of a cleaned-up model and the record of its layers' formats.

The record outlives the release that wrote it, so it names nodes of the source model, and none that
a rewrite made. Only the child imports this.
"""

from collections.abc import Iterable

import onnx_ir as ir

from onnxkiln.base.options import Format, Formats
from onnxkiln.graph.nodes import source_names


class Layers:
    """The nodes of a model as it is now, with the formats that were chosen for it earlier."""

    def __init__(self, model: ir.Model, chosen: Formats | None) -> None:
        self._sources = {str(node.name): source_names(node) for node in model.graph.all_nodes()}
        self._chosen = chosen or {}

    def chosen_as(self, *formats: Format) -> frozenset[str]:
        """The nodes that do the work of a layer with one of these formats."""
        return frozenset(
            node
            for node, sources in self._sources.items()
            if any(self._chosen.get(name) in formats for name in sources)
        )

    def record(self, kept: Iterable[str], narrowed: Iterable[str], narrow: Format) -> Formats:
        """Give the `narrowed` nodes' layers the format `narrow`, and the `kept` ones float32."""
        formats: dict[str, Format] = dict.fromkeys(self._layers_of(narrowed), narrow)
        return formats | dict.fromkeys(self._layers_of(kept), "f32")

    def _layers_of(self, nodes: Iterable[str]) -> list[str]:
        return sorted(name for node in nodes for name in self._sources.get(node, ()))
