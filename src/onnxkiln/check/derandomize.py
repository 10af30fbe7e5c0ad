"""A copy of a model whose random operators draw the same numbers on every engine.

Each random node becomes a look-up in a table of its own, by the position of the element. Only
integer arithmetic picks the entry, so two engines agree to the bit.
"""

import zlib

import numpy as np
import onnx_ir as ir

from onnxkiln.base.specs import Array
from onnxkiln.graph.builder import Builder
from onnxkiln.graph.nodes import subgraphs
from onnxkiln.graph.operators import is_random
from onnxkiln.graph.rewriting.editor import Editor

# A prime, so that rows of any usual length get different noise.
TABLE_SIZE = 1021

# Range and Mod, which number the elements, exist from this opset.
NUMBERING_OPSET = 11


def random_nodes(model: ir.Model) -> list[ir.Node]:
    return [node for node in model.graph.all_nodes() if is_random(node) and not subgraphs(node)]


def derandomized(model: ir.Model, *, by_name: bool = True) -> ir.Model:
    """A copy with no randomness. A node's noise depends on its name, or else on its place."""
    model = model.clone()
    editor = Editor(model)
    for place, node in enumerate(random_nodes(model)):
        if node.op_type == "Dropout":
            node.resize_inputs(2)  # Without `training_mode`, it drops nothing.
            continue
        seed = zlib.crc32(str(node.name).encode()) if by_name else place
        writer = _Writer(node, model.opset_imports[""], np.random.default_rng(seed))
        result = writer.replacement()
        editor.insert(node, writer.nodes, writer.constants)
        editor.redirect(node.outputs[0], result, rename=True)
        editor.remove(node, cascade=False)
    return model


def repeated(build: Builder, vector: ir.Value, like: ir.Value) -> ir.Value:
    """A vector, repeated or cut to as many elements as `like` has. It needs `NUMBERING_OPSET`."""
    zero, one = (build.constant(np.int64(n)) for n in (0, 1))
    places = build.op("Range", zero, build.op("Size", like), one)
    return build.op("Gather", vector, build.op("Mod", places, build.op("Size", vector)))


class _Writer(Builder):
    """Writes the nodes that stand in for one random node."""

    def __init__(self, node: ir.Node, opset: int, rng: np.random.Generator) -> None:
        super().__init__(opset)
        self.random, self.rng = node, rng

    def replacement(self) -> ir.Value:
        attributes = self.random.attributes
        dtype = attributes.get_int("dtype")
        if not self.random.inputs:
            noise = np.resize(self.table(), attributes["shape"].as_ints())
            return self.op("Cast", self.constant(noise), to=dtype or int(ir.DataType.FLOAT))
        given = self.random.inputs[0]
        assert given is not None
        if self.random.op_type == "Multinomial":
            return self.op("Cast", self.classes(given), to=dtype or int(ir.DataType.INT32))
        drawn = self.noise_like(given)
        if self.random.op_type == "Bernoulli":
            drawn = self.op("Less", drawn, self.as_float(given))
        if dtype is None and self.opset >= 15:
            return self.op("CastLike", drawn, given)
        declared = self.random.outputs[0].dtype or given.dtype or ir.DataType.FLOAT
        return self.op("Cast", drawn, to=dtype or int(declared))

    def table(self) -> Array:
        setting = self.random.attributes.get_float
        if self.random.op_type == "Multinomial":
            draws = self.rng.gumbel(size=TABLE_SIZE)
        elif "Normal" in self.random.op_type:
            draws = self.rng.normal(setting("mean", 0.0), setting("scale", 1.0), TABLE_SIZE)
        else:
            draws = self.rng.uniform(setting("low", 0.0), setting("high", 1.0), TABLE_SIZE)
        return draws.astype(np.float32)

    def noise_like(self, given: ir.Value) -> ir.Value:
        if self.opset < NUMBERING_OPSET:
            # All elements get the same number. Subtraction gives zeros of the right shape.
            given = self.as_float(given)
            return self.op("Add", self.op("Sub", given, given), self.constant(self.table()[0]))
        flat = repeated(self, self.constant(self.table()), given)
        return self.op("Reshape", flat, self.op("Shape", given))

    def classes(self, logits: ir.Value) -> ir.Value:
        """The largest of the logits plus Gumbel noise is a draw from their softmax."""
        scores = self.op("Add", self.as_float(logits), self.noise_like(logits))
        repeats = np.array([1, self.random.attributes.get_int("sample_size", 1)], np.int64)
        return self.op("Tile", self.op("ArgMax", scores, axis=1), self.constant(repeats))

    def as_float(self, value: ir.Value) -> ir.Value:
        return self.op("Cast", value, to=int(ir.DataType.FLOAT))
