"""The kernels of one model, each compiled once however many steps call it."""

import functools
from collections.abc import Callable, Sequence

from onnxkiln.compiler.kernels.attention_formats import attention_kernel
from onnxkiln.compiler.kernels.chain import Layer, chain_kernel
from onnxkiln.compiler.kernels.decoding import chunks_kernel
from onnxkiln.compiler.kernels.depthwise import depthwise_kernel
from onnxkiln.compiler.kernels.determinant import pivots_kernel
from onnxkiln.compiler.kernels.forest import forest_kernel
from onnxkiln.compiler.kernels.fourier import fourier_kernel
from onnxkiln.compiler.kernels.integer_winograd import integer_winograd_kernel
from onnxkiln.compiler.kernels.kernel import KERNEL_PARAMETERS, Kernel, Subroutine
from onnxkiln.compiler.kernels.map import map_kernel
from onnxkiln.compiler.kernels.packed_product import packed_product_kernel
from onnxkiln.compiler.kernels.product import product_kernel
from onnxkiln.compiler.kernels.quantize import quantize_kernel
from onnxkiln.compiler.kernels.ranking import survivors_kernel, top_indices_kernel
from onnxkiln.compiler.kernels.recurrence import recurrence_kernel
from onnxkiln.compiler.kernels.regions import regions_kernel
from onnxkiln.compiler.kernels.scaled import scaled_rows_kernel
from onnxkiln.compiler.kernels.scan import scan_kernel, true_indices_kernel
from onnxkiln.compiler.kernels.statement import Statement
from onnxkiln.compiler.kernels.transform import transform_kernel
from onnxkiln.compiler.llvm.code import Code, Function, module_text
from onnxkiln.compiler.llvm.isa import Isa
from onnxkiln.compiler.llvm.linker import link
from onnxkiln.compiler.llvm.machine import object_code
from onnxkiln.compiler.llvm.wasm_objects import bundle
from onnxkiln.compiler.schedule.fusion import FusedKernel
from onnxkiln.compiler.schedule.repeats import Repeats
from onnxkiln.compiler.tensor.core import Tensor
from onnxkiln.compiler.tensor.forest import Forest
from onnxkiln.compiler.tensor.integer_winograd import IntegerWinograd
from onnxkiln.compiler.tensor.operations import (
    Attention,
    AttentionChunks,
    Depthwise,
    PackedProduct,
    Product,
    QuantizedRows,
    Transform,
)
from onnxkiln.compiler.tensor.routines import (
    Fourier,
    Pivots,
    PooledRegions,
    Recurrence,
    Routine,
    Scan,
    Survivors,
    TopIndices,
    TrueIndices,
)
from onnxkiln.compiler.tensor.scaled import ScaledRows
from onnxkiln.engine.header import Linked

_TEMPLATES: dict[type, Callable[..., Kernel]] = {
    PackedProduct: packed_product_kernel,
    Product: product_kernel,
    Depthwise: depthwise_kernel,
    Transform: transform_kernel,
    IntegerWinograd: integer_winograd_kernel,
    Forest: forest_kernel,
    QuantizedRows: quantize_kernel,
    ScaledRows: scaled_rows_kernel,
    AttentionChunks: chunks_kernel,
    Attention: attention_kernel,
}
_ROUTINES: dict[type, Callable[..., Kernel]] = {
    Scan: scan_kernel,
    TrueIndices: true_indices_kernel,
    TopIndices: top_indices_kernel,
    Survivors: survivors_kernel,
    PooledRegions: regions_kernel,
    Fourier: fourier_kernel,
    Pivots: pivots_kernel,
    Recurrence: recurrence_kernel,
}

# LLVM's memory grows with the size of a module.
_FUNCTIONS_A_MODULE = 48


class Library:
    def __init__(self, isa: Isa) -> None:
        self._isa = isa
        self._names: dict[Function, str] = {}
        self._tiles: dict[str, Subroutine] = {}
        self._repeats = Repeats()

    def add(self, fused: FusedKernel) -> tuple[str, Kernel]:
        if fused.chained:
            layers = (*fused.chained, fused)
            kernel = chain_kernel(
                self._isa, [Layer(x.template, x.finished(), x.target) for x in layers]
            )
        else:
            statement = None if isinstance(fused.template, Routine) else fused.finished()
            write = functools.partial(self._write, fused.template, statement)
            kernel = self._repeats.kernel(fused.template, statement, write)
        self._tiles |= {tile.name: tile for tile in kernel.tiles}
        name = self._names.setdefault(kernel.function, f"{kernel.template}_{len(self._names)}")
        return name, kernel

    def _write(self, template: Tensor | None, statement: Statement | None) -> Kernel:
        if statement is None:
            return _ROUTINES[type(template)](self._isa, template)
        if template is None:
            return map_kernel(self._isa, statement)
        return _TEMPLATES[type(template)](self._isa, template, statement)

    def sources(self) -> dict[str, str]:
        """The LLVM IR of each function."""
        named = [(name, function) for function, name in self._names.items()]
        named += [(name, tile.function(self._isa)) for name, tile in sorted(self._tiles.items())]
        return {name: module_text([(name, function)]) for name, function in named}

    def linked(self, progress: Callable[[float], None]) -> Linked:
        named = [(name, function) for function, name in self._names.items()]
        compiled = [_tile_object(self._isa, tile) for _, tile in sorted(self._tiles.items())]
        for first in range(0, len(named), _FUNCTIONS_A_MODULE):
            progress(first / len(named))
            text = module_text(named[first : first + _FUNCTIONS_A_MODULE])
            compiled.append(object_code(text, self._isa.cpu))
        if not self._isa.cpu.is_wasm:
            return link(compiled, self._isa.cpu)
        names = [name for name, _ in named]
        text = module_text([("kernel_address", _kernel_address(self._isa, names))])
        return bundle([*compiled, object_code(text, self._isa.cpu)], names)


def _kernel_address(isa: Isa, names: Sequence[str]) -> Function:
    """`kernel_address(number)`, for code in which a function has no address until it is linked."""
    code = Code(isa, 1)
    for number in code.cases(code.parameters[0], range(len(names))):
        code.leave(code.address_of(names[number], KERNEL_PARAMETERS))
    return code.finish(0)


@functools.cache
def _tile_object(isa: Isa, tile: Subroutine) -> bytes:
    return object_code(module_text([(tile.name, tile.function(isa))]), isa.cpu)
