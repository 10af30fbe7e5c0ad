"""Two graphs that a default WebGPU device cannot run as they are."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


class _Graph:
    """Collects nodes. An input that is not a name becomes a constant."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def many(self, count: int, operator: str, *inputs: object, **attributes: object) -> list[str]:
        name = f"{operator}_{len(self.nodes)}"
        outputs = [f"{name}:{index}" for index in range(count)]
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        self.nodes.append(helper.make_node(operator, names, outputs, name, **attributes))
        return outputs

    def __call__(self, operator: str, *inputs: object, **attributes: object) -> str:
        return self.many(1, operator, *inputs, **attributes)[0]

    def _constant(self, value: object) -> str:
        array = np.asarray(value)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        self.constants.append(numpy_helper.from_array(array, f"constant_{len(self.constants)}"))
        return self.constants[-1].name

    def model(self, input_shape: list, output_shape: list) -> onnx.ModelProto:
        """The graph from "x" to the last node's output, which becomes "y"."""
        self.nodes[-1].output[0] = "y"
        x = helper.make_tensor_value_info("x", TensorProto.FLOAT, input_shape)
        y = helper.make_tensor_value_info("y", TensorProto.FLOAT, output_shape)
        graph = helper.make_graph(self.nodes, "example", [x], [y], self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def wide_split(parts: int = 20) -> onnx.ModelProto:
    """Cut a row into parts, scale each, and join them in reverse."""
    g = _Graph()
    pieces = g.many(parts, "Split", "x", axis=1)
    g("Concat", *[g("Mul", piece, i + 2.0) for i, piece in enumerate(pieces)][::-1], axis=1)
    return g.model([2, 3 * parts], [2, 3 * parts])


def deformable_block(
    batch: int | str = 2, size: int = 12, patches: int = 24, groups: int = 2, reach: float = 2.0
) -> onnx.ModelProto:
    """A decoder block in the manner of BiRefNet, with random weights.

    It stacks strips of the image as channels, then applies a modulated deformable 3×3 convolution
    spelled as exporters spell it. `reach` is the typical offset in pixels.
    """
    g, rng = _Graph(), np.random.default_rng(0)
    channels, taps = 8, 9
    rows = batch if isinstance(batch, int) else -1

    def conv(x: str, outputs: int, inputs: int, gain: float = 1.0, **attributes: object) -> str:
        weight = rng.standard_normal((outputs, inputs, 3, 3)) * gain / np.sqrt(inputs * taps)
        bias = rng.standard_normal(outputs) / 10
        return g("Conv", x, weight, bias, kernel_shape=[3, 3], **attributes)

    same = {"pads": [1, 1, 1, 1]}
    strips = g("Concat", *g.many(patches, "Split", "x", axis=3), axis=1)
    features = g("Relu", conv(strips, channels, 3 * patches, **same))
    offsets = conv(features, groups * taps * 2, channels, reach, **same)
    modulator = g("Mul", g("Sigmoid", conv(features, groups * taps, channels, **same)), 2.0)

    # Where each tap samples, in an image with a border of zeros: [batch, group, tap, yx, h, w].
    grid = np.indices((3, 3)).reshape(2, taps).T[:, :, None, None] + np.indices((size, size))
    offsets = g("Reshape", offsets, [rows, groups, taps, 2, size, size])
    position = g("Add", offsets, grid.astype(np.float32))
    corner = g("Floor", position)
    fraction = g("Sub", position, corner)
    corner = g("Cast", corner, to=TensorProto.INT64)

    def neighbours(axis: int) -> list[tuple[str, str]]:
        """The two pixels on either side along one axis, each with its weight."""
        before = g("Slice", corner, [axis], [axis + 1], [3])
        share = g("Slice", fraction, [axis], [axis + 1], [3])
        sides = (before, g("Sub", 1.0, share)), (g("Add", before, 1), share)
        flat = [rows, groups, taps * size * size, 1]
        return [(g("Reshape", g("Clip", at, 0, size + 1), flat), weight) for at, weight in sides]

    padded = g("Pad", features, [0, 0, 1, 1, 0, 0, 1, 1])
    padded = g("Reshape", padded, [rows, groups, channels // groups, size + 2, size + 2])
    padded = g("Transpose", padded, perm=[0, 1, 3, 4, 2])
    columns = neighbours(1)
    terms = []
    for row, row_weight in neighbours(0):
        for column, column_weight in columns:
            picked = g("GatherND", padded, g("Concat", row, column, axis=3), batch_dims=2)
            picked = g("Transpose", picked, perm=[0, 1, 3, 2])
            picked = g("Reshape", picked, [rows, groups, channels // groups, taps, size, size])
            weight = g("Mul", row_weight, column_weight)
            terms.append(
                g("Mul", picked, g("Reshape", weight, [rows, groups, 1, taps, size, size]))
            )
    modulator = g("Reshape", modulator, [rows, groups, 1, taps, size, size])
    sampled = g("Mul", g("Sum", *terms), modulator)

    # With each pixel's taps laid out as a 3×3 cell, a strided convolution finishes the job.
    sampled = g("Reshape", sampled, [rows, channels, 3, 3, size, size])
    sampled = g("Transpose", sampled, perm=[0, 1, 4, 2, 5, 3])
    sampled = g("Reshape", sampled, [rows, channels, 3 * size, 3 * size])
    g("Add", conv(sampled, channels, channels, strides=[3, 3]), features)
    return g.model([batch, 3, size, size * patches], [batch, channels, size, size])
