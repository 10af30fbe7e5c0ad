"""Make one Gemm of a product of matrices, its transposes and its bias."""

import onnx_ir as ir

from onnxkiln.graph.nodes import attribute, operand, optional, producer
from onnxkiln.graph.passes.transposes import permutation
from onnxkiln.graph.rewriting.rule import Outcome, Replacement, Site, rewrite


def _is_matrix_product(node: ir.Node, site: Site) -> bool:
    a, b = site[node.inputs[0]], site[node.inputs[1]]
    return a.dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16) and a.rank == b.rank == 2


@rewrite("Add")
def fuse_bias(node: ir.Node, site: Site) -> Outcome:
    """MatMul(a, b) + c -> Gemm(a, b, c), if c does not broadcast the product."""
    for place in (0, 1):
        product, bias = producer(node, place, "MatMul", "Gemm"), operand(node, 1 - place)
        if product is None or optional(product, 2) or bias is product.outputs[0]:
            continue
        if not _is_matrix_product(product, site) or site[bias].rank > 2:
            continue
        sizes = zip(site[bias].dims[::-1], site[product.outputs[0]].dims[::-1], strict=False)
        if all(size in (1, whole) for size, whole in sizes):
            settings = {**product.attributes, "beta": None}
            return Replacement(site.op("Gemm", *product.inputs[:2], bias, **settings), [product])
    return None


@rewrite("Gemm", "MatMul")
def fuse_transpose(node: ir.Node, site: Site) -> Outcome:
    """MatMul(Transpose(a), b) -> Gemm(a, b, transA=1)."""
    if node.op_type == "MatMul" and site.opset < 11:  # Until then, Gemm needs a bias.
        return None
    for place, flag in enumerate(("transA", "transB")):
        transpose = producer(node, place, "Transpose")
        if transpose and permutation(transpose, site) == [1, 0] and _is_matrix_product(node, site):
            inputs = list(node.inputs)
            inputs[place] = transpose.inputs[0]
            settings = {**node.attributes, flag: int(not attribute(node, flag))}
            return Replacement(site.op("Gemm", *inputs, **settings))
    return None
