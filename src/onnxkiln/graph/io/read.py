"""Read a model into the form that every pass relies on.

The result is valid, sorted and free of functions. Nodes and values have unique names, weights are
read-only views of their files, and no inner value carries a stored shape. The shapes declared for
outputs, and for the inputs of subgraphs, are kept but are only claims.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError, EncodeError
from onnx_ir.passes.common import InlinePass

from onnxkiln.base.errors import ModelError
from onnxkiln.base.protobuf import CutOff
from onnxkiln.base.system import map_file
from onnxkiln.graph import limits
from onnxkiln.graph.io import wire
from onnxkiln.graph.io.repair import repair
from onnxkiln.graph.io.validate import node_protos, opset_versions, subgraph_protos, validate
from onnxkiln.graph.io.weights import LFS_POINTER, ExternalData, densify, load_tensor
from onnxkiln.graph.names import Names, name_uniquely
from onnxkiln.graph.nodes import graphs
from onnxkiln.graph.signature import MAP_TYPE, clean_shape

# Keys of `model.meta`.
EXTERNAL_FILES = "onnxkiln.external_files"  # The paths of the external data, as a tuple.
STORED_IR_VERSION = "onnxkiln.stored_ir_version"


# What onnx and onnx_ir raise for damage that has no diagnosis of its own here.
_DAMAGE = (
    ValueError,
    TypeError,
    LookupError,
    AssertionError,
    RuntimeError,
    OverflowError,
    ir.passes.InvariantError,
)


def read_model(source: Path | bytes | onnx.ModelProto) -> ir.Model:
    """Raises ModelError, with the cause, for anything but a sound model. Never changes `source`."""
    label = str(source) if isinstance(source, Path) else "the model"
    try:
        proto, lifted = _parse(source, label)
        if not proto.HasField("graph"):
            raise ModelError(f"{label} is not an ONNX model, or is cut off: it has no graph")
        repair(proto)
        validate(proto)
        external = ExternalData(source if isinstance(source, Path) else None)
        model = _deserialize(proto, lifted, external)
        _normalize(model)
    except _DAMAGE as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise ModelError(f"{label} is damaged: {str(cause)[:300]}") from error
    except MemoryError as error:
        raise ModelError(f"{label} needs more memory than there is") from error
    model.meta[EXTERNAL_FILES] = tuple(external.files)
    return model


def _parse(
    source: Path | bytes | onnx.ModelProto, label: str
) -> tuple[onnx.ModelProto, dict[int, memoryview]]:
    if isinstance(source, onnx.ModelProto):
        given = source
        try:
            source = given.SerializeToString()
        except (EncodeError, ValueError):  # Over 2 GB.
            copy = onnx.ModelProto()
            copy.CopyFrom(given)
            return copy, {}
    data = _map_model(source) if isinstance(source, Path) else memoryview(source)
    _refuse_other_formats(bytes(data[:256]), label)
    try:
        return wire.parse_model(data)
    except (ValueError, DecodeError) as error:
        # Every writer opens with the IR version, which is field 1.
        if data[0] != 8:
            raise ModelError(f"{label} is not an ONNX model") from None
        if isinstance(error, CutOff):
            raise ModelError(
                f"{label} is cut off (truncated) after {len(data)} bytes, or damaged. "
                "Download or export it again."
            ) from None
        raise ModelError(
            f"{label} cannot be parsed: it is damaged, or its subgraphs are nested deeper than "
            f"the limit of {limits.DEEPEST_NESTING}"
        ) from None


def _map_model(path: Path) -> memoryview:
    try:
        if path.is_dir():
            raise ModelError(f"{path} is a folder, not a model. Name the .onnx file in it.")
        if not path.exists():
            raise ModelError(f"{path} does not exist")
        if not path.is_file():
            raise ModelError(f"{path} is not a regular file")
        return map_file(path)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error


def _refuse_other_formats(opening: bytes, label: str) -> None:
    """Recognize the files that are often mistaken for a model, and say what each is."""
    if not opening:
        raise ModelError(f"{label} is empty. Download or export it again.")
    if opening.startswith(LFS_POINTER):
        raise ModelError(
            f"{label} is a Git LFS pointer, not a model. Run `git lfs pull` in its repository."
        )
    text = opening.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<body", b"<!--", b"<?xml")):
        raise ModelError(
            f"{label} is an HTML page, not a model. Download the file itself, "
            "not the page that shows it."
        )
    if opening.startswith((b"PK\x03\x04", b"\x1f\x8b")):
        raise ModelError(
            f"{label} is an archive or a PyTorch checkpoint, not an ONNX model. "
            "Unpack it, or export it to ONNX."
        )
    if opening.startswith(b"GGUF") or opening[4:10] == b'\0\0\0\0{"':
        kind = "GGUF" if opening.startswith(b"GGUF") else "safetensors"
        raise ModelError(
            f"{label} is a {kind} file, not an ONNX model. Use an ONNX export of the model, "
            "such as `optimum-cli export onnx` makes."
        )
    if opening[4:8] == b"ORTM":
        raise ModelError(f"{label} is in ONNX Runtime's own format. Use the .onnx file instead.")


def _deserialize(
    proto: onnx.ModelProto, lifted: Mapping[int, memoryview], external: ExternalData
) -> ir.Model:
    _respell(proto, external)
    # onnx_ir neither checks tensors nor follows links to their files. It is therefore handed
    # numbered placeholders, which are then exchanged for the tensors loaded here.
    tensors = []
    for position, stored in enumerate(_tensor_protos(proto)):
        tensors.append(load_tensor(stored, external, lifted.get(position)))
        placeholder = onnx.TensorProto(
            name=stored.name, data_type=stored.data_type, dims=stored.dims
        )
        placeholder.doc_string = str(position)
        stored.CopyFrom(placeholder)
    map_types = _take_map_types(proto.graph)
    model = ir.serde.deserialize_model(proto)
    for value in (*model.graph.inputs, *model.graph.outputs):
        if value.name in map_types:
            value.meta[MAP_TYPE] = map_types[value.name]

    def loaded(placeholder: ir.TensorProtocol) -> ir.TensorProtocol:
        return tensors[int(placeholder.doc_string or "")]

    for top in (model.graph, *(function.graph for function in model.functions.values())):
        for graph in graphs(top):
            for value in graph.initializers.values():
                assert value.const_value is not None
                value.const_value = loaded(value.const_value)
    holders: list[ir.Node | ir.Function] = [*model.graph.all_nodes(), *model.functions.values()]
    holders += [node for function in model.functions.values() for node in function.all_nodes()]
    for holder in holders:
        for name, entry in list(holder.attributes.items()):
            if entry.type == ir.AttributeType.TENSOR and entry.value is not None:
                holder.attributes[name] = ir.AttrTensor(name, loaded(entry.value))
            elif entry.type == ir.AttributeType.TENSORS and entry.value is not None:
                holder.attributes[name] = ir.AttrTensors(name, [*map(loaded, entry.value)])
    return model


def _take_map_types(graph: onnx.GraphProto) -> dict[str, onnx.TypeProto]:
    taken = {}
    for info in (*graph.input, *graph.output, *graph.value_info):
        inner = info.type
        while (kind := inner.WhichOneof("value")) in ("sequence_type", "optional_type"):
            inner = getattr(inner, kind).elem_type
        if kind == "map_type":
            taken[info.name] = onnx.TypeProto.FromString(info.type.SerializeToString())
            info.ClearField("type")
    return taken


def restore_map_types(model: ir.Model, proto: onnx.ModelProto) -> onnx.ModelProto:
    """Put back into the model's serialized form the types that onnx_ir cannot hold."""
    edges = (*model.graph.inputs, *model.graph.outputs)
    for value, info in zip(edges, (*proto.graph.input, *proto.graph.output), strict=True):
        if MAP_TYPE in value.meta:
            info.type.CopyFrom(value.meta[MAP_TYPE])
    return proto


def _all_nodes(proto: onnx.ModelProto) -> list[onnx.NodeProto]:
    bodies = [proto.graph.node, *(function.node for function in proto.functions)]
    return [node for body in bodies for node in node_protos(body)]


def _tensor_protos(proto: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Every stored tensor, the main graph's initializers first."""
    yield from proto.graph.initializer
    nodes = _all_nodes(proto)
    yield from (t for node in nodes for graph in subgraph_protos(node) for t in graph.initializer)
    for entries in (*(n.attribute for n in nodes), *(f.attribute_proto for f in proto.functions)):
        for entry in entries:
            if entry.type == onnx.AttributeProto.TENSOR and not entry.ref_attr_name:
                yield entry.t
            yield from entry.tensors


def _respell(proto: onnx.ModelProto, external: ExternalData) -> None:
    """Replace what onnx_ir cannot hold, or cannot inline, by something that means the same."""
    nodes = _all_nodes(proto)
    inner = [graph for node in nodes for graph in subgraph_protos(node)]
    for graph in (proto.graph, *inner):
        graph.initializer.extend(densify(sparse, external) for sparse in graph.sparse_initializer)
        graph.ClearField("sparse_initializer")
    # An input that is also an output is one value, and what counts is its declaration as an input.
    declared = {info.name: info.type for info in proto.graph.input}
    for info in (*proto.graph.output, *proto.graph.value_info):
        if info.name in declared:
            info.type.CopyFrom(declared[info.name])
    for node in nodes:
        for entry in node.attribute if node.op_type == "Constant" else ():
            if entry.HasField("sparse_tensor"):
                dense = densify(entry.sparse_tensor, external)
                entry.CopyFrom(onnx.helper.make_attribute("value", dense))

    # Each output of a subgraph or function must be a distinct result of one of its own nodes.
    names = Names(name for node in nodes for name in (*node.input, *node.output))

    def own_outputs(body: onnx.GraphProto | onnx.FunctionProto, wanted: list[str]) -> list[str]:
        made = {name for node in body.node for name in node.output}
        outputs = [name if name in made else names.fresh(f"{name}_out") for name in wanted]
        seen = set()
        for index, name in enumerate(wanted):
            if outputs[index] in seen:
                outputs[index] = names.fresh(f"{name}_out")
            if outputs[index] != name:
                body.node.append(onnx.helper.make_node("Identity", [name], [outputs[index]]))
            seen.add(outputs[index])
        return outputs

    for graph in inner:
        outputs = own_outputs(graph, [info.name for info in graph.output])
        for info, name in zip(graph.output, outputs, strict=True):
            info.name = name
    opsets = opset_versions(proto.opset_import)
    for function in proto.functions:
        function.output[:] = own_outputs(function, list(function.output))
        opsets = opset_versions(function.opset_import) | opsets
    for imports in (proto.opset_import, *(function.opset_import for function in proto.functions)):
        del imports[:]
        imports.extend(onnx.helper.make_opsetid(*entry) for entry in opsets.items())


def _normalize(model: ir.Model) -> None:
    if model.functions:
        for function in model.functions.values():
            _sort(function.graph)
        InlinePass()(model)
        model.functions.clear()
    _sort(model.graph)
    name_uniquely(model)

    model.meta[STORED_IR_VERSION] = model.ir_version
    if model.ir_version < 4:  # Every weight had to be listed as an input, and is a constant.
        for graph in graphs(model.graph):
            graph.inputs[:] = [value for value in graph.inputs if value.const_value is None]
        model.ir_version = 4

    domains = {""}
    for graph in graphs(model.graph):
        graph.name = graph.name or "graph"
        _drop_annotations(graph)
        _check_loops(graph)
        domains.update(node.domain for node in graph)
    for domain in model.opset_imports.keys() - domains:
        del model.opset_imports[domain]


def _check_loops(graph: ir.Graph) -> None:
    """ONNX Runtime reads a Loop's count and condition without looking whether there is one."""
    for node in graph:
        controls = node.inputs[:2] if (node.domain, node.op_type) == ("", "Loop") else ()
        for value in controls:
            if value is not None and value.const_value is not None and not value.const_value.size:
                raise ModelError(f'Loop node "{node.name}" is controlled by an empty tensor')


def _sort(graph: ir.Graph) -> None:
    try:
        graph.sort()
    except ValueError:
        raise ModelError("the graph has a cycle: some node depends on its own output") from None


def _drop_annotations(graph: ir.Graph) -> None:
    for value in graph.initializers.values():
        if not value.is_graph_input() and value.const_value is not None:
            value.type = ir.TensorType(value.const_value.dtype)
            value.shape = ir.Shape(value.const_value.shape.numpy())
    for value in (*graph.inputs, *graph.outputs):
        if value.shape is not None:
            value.shape = ir.Shape(clean_shape(value.shape))
    for node in graph:
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = None
                if not node.domain:  # Nothing else can tell the type of a foreign result.
                    value.type = None
