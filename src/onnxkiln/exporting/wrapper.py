"""Writes `NAME.onnx`: a model of one node, which stands for a whole exported model.

It has the source's inputs, outputs and metadata. `c/custom_op.c` implements the node as a custom
operator of ONNX Runtime.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxkiln.base.errors import UnsupportedError
from onnxkiln.base.ort import IR_VERSION, new_session, session_options
from onnxkiln.base.system import utf8_path
from onnxkiln.targets.manifest import Interface

if TYPE_CHECKING:
    import onnx

MARK = "onnxkiln-export:"
_OPSETS = {"": 17, "ai.onnx.ml": 1}
_ABOUT = ("producer_name", "producer_version", "domain", "model_version", "doc_string")


def identifier(source_digest: str) -> str:
    """The text by which a host recognizes the wrapper of a source model among any bytes."""
    return MARK + source_digest


def wrapper_model(name: str, interface: Interface, source: Path, source_digest: str) -> bytes:
    """`interface` is the export's own, from `exported_interface`."""
    import onnx
    from google.protobuf.message import EncodeError
    from onnx import helper

    original = onnx.load(utf8_path(source), format="protobuf", load_external_data=False)
    domain, inputs = f"onnxkiln.{name}", [spec.name for spec in interface.inputs]
    # The node cannot give a value the name of an input, nor give a list of maps.
    renamed = {*inputs, *interface.map_keys}
    outputs = [_inner(s.name) if s.name in renamed else s.name for s in interface.outputs]
    node = helper.make_node("Model", inputs, outputs, name, identifier(source_digest), domain)
    graph = helper.make_graph(
        [node, *_zip_maps(interface.map_keys)],
        original.graph.name,
        [value for value in original.graph.input if value.name in inputs],
        original.graph.output,
        list(_defaults(interface, source)),
        original.graph.doc_string,
    )
    _add_inferred_shapes(graph.output, source)
    model = helper.make_model(
        graph,
        ir_version=IR_VERSION,
        opset_imports=[helper.make_opsetid(*each) for each in {**_OPSETS, domain: 1}.items()],
        **{field: getattr(original, field) for field in _ABOUT if original.HasField(field)},
    )
    model.metadata_props.extend(original.metadata_props)
    try:
        return bytes(model.SerializeToString())
    except (EncodeError, ValueError):
        raise UnsupportedError(
            f"the defaults of the optional inputs exceed the 2 GB that {name}.onnx can hold. "
            "Remove the weights from the model's inputs."
        ) from None


def _inner(name: str) -> str:
    return f"{name}/onnxkiln"


def _zip_maps(map_keys: Mapping[str, Sequence[Any]]) -> Iterator["onnx.NodeProto"]:
    from onnx import helper

    for name, keys in map_keys.items():
        kind = "strings" if any(isinstance(key, str) for key in keys) else "int64s"
        labels: dict[str, Any] = {f"classlabels_{kind}": keys}
        yield helper.make_node("ZipMap", [_inner(name)], [name], domain="ai.onnx.ml", **labels)


def _defaults(interface: Interface, source: Path) -> Iterator["onnx.TensorProto"]:
    from onnx import numpy_helper

    from onnxkiln.graph.io.read import read_model

    if optional := [spec.name for spec in interface.inputs if spec.optional]:
        weights = read_model(source).graph.initializers
        for name in optional:
            tensor = weights[name].const_value
            assert tensor is not None
            yield numpy_helper.from_array(tensor.numpy(), name)


def _add_inferred_shapes(outputs: Sequence["onnx.ValueInfoProto"], source: Path) -> None:
    """ONNX Runtime reports the shapes that it infers, and cannot infer any through our node."""
    from onnx import helper

    with suppress(Exception):  # If it cannot open the source, the declared shapes stay.
        options = session_options(1, optimize=True)
        options.add_session_config_entry("session.disable_prepacking", "1")
        for value, seen in zip(outputs, new_session(source, options).get_outputs(), strict=True):
            if seen.shape and value.type.HasField("tensor_type"):
                element = value.type.tensor_type.elem_type
                value.type.CopyFrom(helper.make_tensor_type_proto(element, seen.shape))
