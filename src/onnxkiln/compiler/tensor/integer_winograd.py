"""A quantized convolution by Winograd's algorithm, from its transformed input on."""

from collections.abc import Sequence

from onnxkiln.compiler.tensor.core import Tensor
from onnxkiln.compiler.tensor.expr import INT32
from onnxkiln.compiler.tensor.operations import Template
from onnxkiln.sizes.dims import Shape

Matrix = Sequence[Sequence[float]]


class IntegerWinograd(Template):
    """`[image, row, pixel, filter]`: a 3×3 convolution of transformed patches, modulo 2**32.

    The first source is `[point, patch, channel]` in int16, with an even number of channels. The
    second is the int8 levels of the weights, as `[panel, pair of channels, vector, tap, lane, 2]`.
    A third has their zero points, if any is not 0, as `[filter, 2]` in int16.
    """

    def __init__(
        self, shape: Shape, for_filter: Matrix, for_output: Matrix, sources: Sequence[Tensor]
    ) -> None:
        super().__init__(INT32, shape, None, sources)
        self.epilogue_extents, self.for_filter, self.for_output = shape, for_filter, for_output
