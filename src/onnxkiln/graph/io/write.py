"""Write a model as a standard ONNX file: whole or not at all, and without copying its weights."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
import onnx_ir as ir

from onnxkiln.base.errors import InputError, ModelError
from onnxkiln.base.system import local_name, map_file, utf8_path
from onnxkiln.base.writing import check_outputs, drafts
from onnxkiln.graph.io import wire
from onnxkiln.graph.io.locations import external_locations
from onnxkiln.graph.io.read import STORED_IR_VERSION, restore_map_types
from onnxkiln.graph.nodes import graphs

_PROTOBUF_LIMIT = 2**31 - 2**26  # Less some room for the nodes.
_SMALL = 1024  # Shape inference reads small tensors, and does not look for them in other files.
_PAGE = 4096


def write_model(model: ir.Model, path: Path, *, external: bool = False) -> None:
    """With `external`, and always near 2 GB, the large weights go to the file `data_path(path)`."""
    with staged_model(model, path, external=external):
        pass


def data_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


@contextlib.contextmanager
def staged_model(
    model: ir.Model, path: Path, sources: Sequence[Path] = (), *, external: bool = False
) -> Iterator[Path]:
    """Yield a complete copy of the files, and move it to `path` if the block raises nothing."""
    external = external or needs_external_data(model)
    with drafts(checked_paths(path, sources, external=external), sources) as folder:
        _write(model, folder / path.name, external)
        yield folder / path.name


def checked_paths(path: Path, sources: Sequence[Path], *, external: bool) -> list[Path]:
    """The files of a model at `path`. Raises InputError if one of them must not be replaced.

    The user did not name the data file, so it is replaced only if no other model reads it.
    """
    data = data_path(path)
    paths = [data, path] if external else [path]
    check_outputs(paths, sources)
    if external and data.exists():
        others = (each for each in path.parent.iterdir() if each.suffix.lower() == ".onnx")
        reader = next((each for each in others if each != path and _reads(each, data)), None)
        if reader or not _reads(path, data):
            owner = f"holds the weights of {reader}" if reader else f"is no part of {path}"
            raise InputError(
                f"the weights would replace {data}, which {owner}. "
                "Choose another output, or remove that file."
            )
    return paths


def _reads(model: Path, data: Path) -> bool:
    with contextlib.suppress(OSError, ValueError):
        locations = external_locations(map_file(model)) if model.is_file() else ()
        files = (model.parent / local_name(location) for location in locations)
        return any(file.exists() and file.samefile(data) for file in files)
    return False


def restore_ir_version(model: ir.Model) -> None:
    """Go back below IR version 4 if the source was, which lists the weights as inputs again."""
    stored = model.meta.get(STORED_IR_VERSION, model.ir_version)
    _, *inner = graphs(model.graph)
    if stored == 3 and not any(graph.initializers for graph in inner):
        weights = model.graph.initializers.values()
        model.graph.inputs.extend([value for value in weights if not value.is_graph_input()])
        model.ir_version = stored


def needs_external_data(model: ir.Model) -> bool:
    tensors = (t for graph in graphs(model.graph) for t in graph.initializers.tensors())
    return sum(t.nbytes for t in tensors if t.dtype != ir.DataType.STRING) > _PROTOBUF_LIMIT


def _write(model: ir.Model, path: Path, external: bool) -> None:
    weights = []
    if external:
        large = [value for graph in graphs(model.graph) for value in _large_weights(graph)]
        with data_path(path).open("wb") as file:
            offsets = [_append(file, _raw(value)) for value in large]
        proto = _serialize(model, large, utf8_path(data_path(path).name), offsets)
    else:
        large = _large_weights(model.graph)
        proto = _serialize(model, large, "", [0] * len(large))
        stored = proto.graph.initializer
        stored.sort(key=lambda tensor: tensor.data_location == onnx.TensorProto.EXTERNAL)
        first = len(stored) - len(large)
        for value, tensor in zip(large, stored[first:], strict=True):
            header = onnx.TensorProto(
                name=tensor.name, data_type=tensor.data_type, dims=tensor.dims
            )
            weights.append((header, _raw(value)))
        del stored[first:]
    with path.open("wb") as file:
        wire.write_model(file, proto, weights)


def _large_weights(graph: ir.Graph) -> list[ir.Value]:
    return [
        value
        for value in graph.initializers.values()
        if (tensor := value.const_value) is not None
        and tensor.dtype != ir.DataType.STRING
        and (tensor.nbytes > _SMALL or isinstance(tensor, ir.ExternalTensor))
    ]


def _raw(value: ir.Value) -> memoryview:
    tensor = value.const_value
    assert tensor is not None
    if tensor.dtype.bitwidth < 8:
        return memoryview(tensor.tobytes())
    return np.ascontiguousarray(tensor.numpy()).reshape(-1).view(np.uint8).data


def _append(file: BinaryIO, raw: memoryview) -> int:
    """Aligned, so that a runtime can map the weight instead of copying it."""
    file.write(bytes(-file.tell() % (_PAGE if len(raw) >= 16 * _PAGE else 64)))
    offset = file.tell()
    file.write(raw)
    return offset


def _serialize(
    model: ir.Model, large: Sequence[ir.Value], location: str, offsets: Sequence[int]
) -> onnx.ModelProto:
    """The model with references in place of the large weights."""
    tensors = [value.const_value for value in large]
    try:
        for value, tensor, offset in zip(large, tensors, offsets, strict=True):
            assert tensor is not None
            shape = ir.Shape(tensor.shape.numpy())
            value.const_value = ir.ExternalTensor(
                location, offset, tensor.nbytes, tensor.dtype, shape=shape, name=value.name or ""
            )
        proto = ir.serde.serialize_model(model)
    except ir.serde.SerdeError as error:  # Such as text that is not UTF-8, which reading accepts.
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise ModelError(f"the model is damaged, and cannot be written: {cause}") from error
    finally:
        for value, tensor in zip(large, tensors, strict=True):
            value.const_value = tensor
    restore_map_types(model, proto)
    # onnx_ir repeats each weight's type and shape as an annotation.
    names = model.graph.initializers
    annotations = [info for info in proto.graph.value_info if info.name not in names]
    proto.graph.ClearField("value_info")
    proto.graph.value_info.extend(annotations)
    return proto
