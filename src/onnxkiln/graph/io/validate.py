"""Refuse a ModelProto that is damaged, too new or beyond the limits, and say why."""

import graphlib
import re
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping

import onnx

from onnxkiln.base.errors import ModelError
from onnxkiln.base.specs import LONGEST_AXIS
from onnxkiln.graph import limits
from onnxkiln.graph.operators.schemas import Schema, schema

_FunctionKey = tuple[str, str, str]

_TYPE_ATTRIBUTES = {"dtype", "output_datatype", "output_dtype", "stash_type", "to"}
# onnx's shape inference, and with it ONNX Runtime, never returns from some other equations.
_TERM = rb"[a-zA-Z]*(\.\.\.[a-zA-Z]*)?"
_EQUATION = re.compile(rb"%b(,%b)*(->%b)?" % (_TERM, _TERM, _TERM))


def validate(model: onnx.ModelProto) -> None:
    """Check all but the weights and the order of nodes."""
    opsets = opset_versions(model.opset_import)
    _check_versions(model, opsets)
    _check_expansion(model)
    for info in model.graph.input:
        _check_input(info)
    if not model.graph.output:
        raise ModelError("the model has no outputs")
    local = {_key(function) for function in model.functions}
    _check_graph(model.graph, ChainMap(), opsets, local)
    for function in model.functions:
        own = opset_versions(function.opset_import)
        _check_function_opsets(function, own, opsets)
        scope = ChainMap(dict.fromkeys(function.input))
        _check_nodes(function.node, function.output, scope, opsets | own, local)


def opset_versions(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    """Of a domain that is imported twice, ONNX Runtime takes the later version."""
    return {_domain(entry.domain): entry.version for entry in imports}


def subgraph_protos(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def node_protos(nodes: Iterable[onnx.NodeProto], depth: int = 0) -> Iterator[onnx.NodeProto]:
    """The nodes and, recursively, those of their subgraphs."""
    if depth > limits.DEEPEST_NESTING:
        raise ModelError(f"subgraphs are nested deeper than the limit of {limits.DEEPEST_NESTING}")
    for node in nodes:
        yield node
        for graph in subgraph_protos(node):
            yield from node_protos(graph.node, depth + 1)


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _key(item: onnx.FunctionProto | onnx.NodeProto) -> _FunctionKey:
    name = item.op_type if isinstance(item, onnx.NodeProto) else item.name
    return _domain(item.domain), name, item.overload


def _describe(node: onnx.NodeProto) -> str:
    return f'{node.op_type} node "{node.name or next(iter(node.output), "")}"'


def _check_versions(model: onnx.ModelProto, opsets: Mapping[str, int]) -> None:
    if not opsets:
        raise ModelError("the model imports no opset, so it is cut off or was never finished")
    newest = onnx.defs.onnx_opset_version()
    if opsets.get("", 1) > newest:
        raise ModelError(
            f"opset {opsets['']} is too new: the newest known is {newest}. "
            "Upgrade onnxkiln and onnx, or export the model with an older opset."
        )
    if opsets.get("", 1) < 1:
        raise ModelError(f"the model imports opset {opsets['']}, which does not exist")
    if model.ir_version > onnx.IR_VERSION:
        raise ModelError(
            f"IR version {model.ir_version} is too new: the newest known is {onnx.IR_VERSION}. "
            "Upgrade onnxkiln and onnx, or export the model with an older version."
        )


def _check_expansion(model: onnx.ModelProto) -> None:
    """Count what inlining would make, before a few bytes become millions of nodes."""
    bodies = {_key(f): [_key(node) for node in node_protos(f.node)] for f in model.functions}
    callees = {key: bodies.keys() & set(body) for key, body in bodies.items()}
    sizes: dict[_FunctionKey, int] = {}
    depths: dict[_FunctionKey, int] = {}
    try:
        order = list(graphlib.TopologicalSorter(callees).static_order())
    except graphlib.CycleError as error:
        name = error.args[1][0][1]
        raise ModelError(f'function "{name}" is recursive: its calls form a cycle') from None
    for key in order:
        sizes[key] = 1 + sum(sizes.get(callee, 1) for callee in bodies[key])
        depths[key] = 1 + max((depths[callee] for callee in callees[key]), default=0)
        if depths[key] > limits.DEEPEST_NESTING:
            raise ModelError(
                f"function calls are nested deeper than the limit of {limits.DEEPEST_NESTING}"
            )
    count = sum(sizes.get(_key(node), 1) for node in node_protos(model.graph.node))
    count = max([count, *sizes.values()])
    if count > limits.MOST_NODES:
        raise ModelError(
            f"the model has {count:,} nodes with its functions inlined; "
            f"the limit is {limits.MOST_NODES:,}"
        )


def _check_input(info: onnx.ValueInfoProto) -> None:
    kind, tensor = info.type.WhichOneof("value"), info.type.tensor_type
    known = 0 < tensor.elem_type <= max(onnx.TensorProto.DataType.values())
    if kind is None or (kind == "tensor_type" and not known):
        raise ModelError(f'input "{info.name}" has no valid type')
    if len(tensor.shape.dim) > limits.HIGHEST_RANK:
        raise ModelError(
            f'input "{info.name}" has {len(tensor.shape.dim)} axes; '
            f"the limit is {limits.HIGHEST_RANK}"
        )
    elements = 1
    for axis in tensor.shape.dim:
        elements *= max(axis.dim_value, 1)
        if axis.dim_value > LONGEST_AXIS or elements > limits.LARGEST_TENSOR:
            raise ModelError(
                f'input "{info.name}" is too large: the limits are {LONGEST_AXIS:,} for an axis '
                f"and {limits.LARGEST_TENSOR:,} for all elements"
            )


def _check_function_opsets(
    function: onnx.FunctionProto, own: Mapping[str, int], opsets: Mapping[str, int]
) -> None:
    for node in node_protos(function.node):
        domain = _domain(node.domain)
        if domain in own and domain in opsets:
            there = schema(node.op_type, own[domain], domain)
            here = schema(node.op_type, opsets[domain], domain)
            if not _fits_both(node, there, here):
                raise ModelError(
                    f'function "{function.name}" imports opset {own[domain]}, where '
                    f"{node.op_type} is not what it is in the model's opset {opsets[domain]}"
                )


def _fits_both(node: onnx.NodeProto, a: Schema | None, b: Schema | None) -> bool:
    """Whether two versions of the node's operator differ only in types, and in forms it lacks."""
    if a is None or b is None or a.since == b.since:
        return (a is None) == (b is None)
    one, other = a.definition, b.definition
    shared = a.attributes.keys() & b.attributes.keys()
    inputs = [[formal.name for formal in each.inputs[: len(node.input)]] for each in (one, other)]
    return (
        inputs[0] == inputs[1]
        and {entry.name for entry in node.attribute} | b.required_attributes <= shared
        and all(
            one.attributes[n].default_value == other.attributes[n].default_value for n in shared
        )
    )


def _check_graph(
    graph: onnx.GraphProto,
    outer: ChainMap[str, None],
    opsets: Mapping[str, int],
    local: set[_FunctionKey],
) -> None:
    inputs, weights = outer.new_child(), outer.new_child()
    _define((info.name for info in graph.input), inputs)
    _define((tensor.name for tensor in graph.initializer), weights)
    _define((sparse.values.name for sparse in graph.sparse_initializer), weights)
    scope = outer.new_child({**inputs.maps[0], **weights.maps[0]})
    _check_nodes(graph.node, (info.name for info in graph.output), scope, opsets, local)


def _define(names: Iterable[str], scope: ChainMap[str, None]) -> None:
    for name in names:
        # Protobuf hands over bytes where a string is not UTF-8.
        if not name or not isinstance(name, str):
            raise ModelError(f"a value has the invalid name {name!r}")
        if name in scope.maps[0]:
            raise ModelError(f'value "{name}" is defined twice')
        scope[name] = None


def _check_nodes(
    nodes: Iterable[onnx.NodeProto],
    outputs: Iterable[str],
    scope: ChainMap[str, None],
    opsets: Mapping[str, int],
    local: set[_FunctionKey],
) -> None:
    _define((name for node in nodes for name in node.output if name), scope)
    for node in nodes:
        for name in node.input:
            if name and name not in scope:
                raise ModelError(
                    f'{_describe(node)} reads "{name}", which is undefined: '
                    "no input, weight or node has that name"
                )
        if _key(node) not in local:
            _check_operator(node, opsets)
        for graph in subgraph_protos(node):
            _check_graph(graph, scope, opsets, local)
    for name in outputs:
        if name not in scope:
            raise ModelError(f'output "{name}" is undefined: no node produces it')


def _check_operator(node: onnx.NodeProto, opsets: Mapping[str, int]) -> None:
    domain = _domain(node.domain)
    if not node.op_type or not all(isinstance(text, str) for text in (node.op_type, node.name)):
        raise ModelError(f"{_describe(node)} has no valid operator or name")
    if domain not in opsets:
        raise ModelError(f'{_describe(node)} is of the domain "{domain}", which is not imported')
    rules = schema(node.op_type, opsets[domain], domain)
    if rules is None:  # Whether some target knows it is for that target to say.
        return
    if len(node.input) not in rules.inputs or len(node.output) not in rules.outputs:
        raise ModelError(
            f"{_describe(node)} has {len(node.input)} inputs and {len(node.output)} outputs, "
            f"which opset {opsets[domain]} does not allow"
        )
    for index, name in enumerate(node.input):
        if not name and index not in rules.optional_inputs and node.op_type != "Loop":
            raise ModelError(f"{_describe(node)} lacks its input {index}")
    for name in rules.required_attributes - {attribute.name for attribute in node.attribute}:
        raise ModelError(f'{_describe(node)} lacks its attribute "{name}"')
    for attribute in node.attribute:
        if attribute.type != rules.attributes.get(attribute.name, attribute.type):
            raise ModelError(f'attribute "{attribute.name}" of {_describe(node)} has a wrong type')
        if not _is_meaningful(attribute, node.op_type):
            raise ModelError(f'attribute "{attribute.name}" of {_describe(node)} is not valid')


def _is_meaningful(attribute: onnx.AttributeProto, operator: str) -> bool:
    if attribute.name in _TYPE_ATTRIBUTES:
        return attribute.i in onnx.TensorProto.DataType.values()
    if operator == "Einsum":
        return _EQUATION.fullmatch(attribute.s.replace(b" ", b"")) is not None
    return True
