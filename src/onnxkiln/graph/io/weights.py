"""Turn stored tensors into checked arrays, without copying those that lie in a file.

Afterwards every numeric tensor is an `ir.Tensor` (or an `ir.PackedTensor`, below 8 bits) whose
data is exactly as long as its shape says.
"""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from onnxkiln.base.errors import ModelError
from onnxkiln.base.external_data import data_file
from onnxkiln.base.system import map_file
from onnxkiln.graph import limits

LFS_POINTER = b"version https://git-lfs"


class ExternalData:
    """The files beside a model that hold its weights. Each is mapped once."""

    def __init__(self, model: Path | None) -> None:
        self._model = model
        self._paths: dict[str, Path] = {}
        self.files: dict[Path, memoryview] = {}

    def region(self, tensor: onnx.TensorProto, size: int) -> memoryview:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        path = self._path(tensor.name, entries.get("location", ""))
        if path not in self.files:
            self.files[path] = self._open(tensor.name, path)
        offset, length = entries.get("offset") or "0", entries.get("length") or "0"
        if not (offset.isdecimal() and length.isdecimal()):
            raise ModelError(f'weight "{tensor.name}" has an invalid external offset or length')
        end = int(offset) + (int(length) or size)
        if end > len(self.files[path]):
            raise ModelError(
                f"external data {path} is cut off: it has {len(self.files[path])} bytes, but "
                f'weight "{tensor.name}" ends at byte {end}. Download or export it again.'
            )
        return self.files[path][int(offset) : end]

    def _path(self, name: str, location: str) -> Path:
        if self._model is None:
            raise ModelError(
                f'weight "{name}" is in the external data file "{location}", which a model in '
                "memory cannot reach. Pass the model's path instead."
            )
        if location not in self._paths:
            self._paths[location] = data_file(self._model, location)
        return self._paths[location]

    def _open(self, name: str, path: Path) -> memoryview:
        try:
            if not path.is_file():
                raise ModelError(
                    f'external data {path} is missing; it holds weight "{name}". '
                    "Copy or download it together with the model."
                )
            data = map_file(path)
        except OSError as error:
            raise ModelError(f"cannot read external data {path}: {error.strerror}") from error
        if data[: len(LFS_POINTER)] == LFS_POINTER:
            raise ModelError(
                f"external data {path} is a Git LFS pointer. Run `git lfs pull` in its repository."
            )
        return data


def load_tensor(
    tensor: onnx.TensorProto, external: ExternalData, raw: memoryview | None = None
) -> ir.TensorProtocol:
    """Check and wrap a tensor. `raw` is its data, if that was lifted out of the message."""
    name, dims = tensor.name, list(tensor.dims)
    if tensor.data_type == onnx.TensorProto.STRING:
        if len(tensor.string_data) != _byte_size(name, ir.DataType.UINT8, dims):
            raise ModelError(f'weight "{name}" does not hold as many strings as its shape {dims}')
        return ir.serde.deserialize_tensor(tensor)
    dtype = _element_type(tensor)
    size = _byte_size(name, dtype, dims)
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raw = external.region(tensor, size)
    elif raw is None:
        raw = memoryview(ir.serde.TensorProtoTensor(tensor).tobytes())
    if len(raw) != size:
        raise ModelError(
            f'weight "{name}" is {"shorter" if len(raw) < size else "longer"} than its shape: '
            f"it holds {len(raw)} bytes, but {dtype.name.lower()}{dims} takes {size}"
        )
    if dtype.bitwidth < 8:
        return ir.PackedTensor(np.frombuffer(raw, np.uint8), dtype, shape=dims, name=name)
    return ir.Tensor(np.frombuffer(raw, dtype.numpy()).reshape(dims), dtype, name=name)


def densify(sparse: onnx.SparseTensorProto, external: ExternalData) -> onnx.TensorProto:
    name, dims = sparse.values.name, list(sparse.dims)
    if _byte_size(name, _element_type(sparse.values), dims) > limits.LARGEST_SPARSE_TENSOR:
        raise ModelError(
            f'sparse weight "{name}" of shape {dims} is over the limit of '
            f"{limits.LARGEST_SPARSE_TENSOR >> 30} GiB"
        )
    values = load_tensor(sparse.values, external).numpy()
    indices = load_tensor(sparse.indices, external).numpy()
    dense = np.zeros(dims, values.dtype)
    if indices.ndim == 2:
        dense[tuple(indices.T)] = values
    else:
        dense.reshape(-1)[indices] = values
    return onnx.numpy_helper.from_array(dense, name)


def _element_type(tensor: onnx.TensorProto) -> ir.DataType:
    if not 0 < tensor.data_type <= max(ir.DataType):
        raise ModelError(f'weight "{tensor.name}" has the unknown data type {tensor.data_type}')
    return ir.DataType(tensor.data_type)


def _byte_size(name: str, dtype: ir.DataType, dims: Sequence[int]) -> int:
    if len(dims) > limits.HIGHEST_RANK:
        raise ModelError(
            f'weight "{name}" has {len(dims)} axes; the limit is {limits.HIGHEST_RANK}'
        )
    if any(size < 0 for size in dims):
        raise ModelError(f'weight "{name}" has a negative size in its shape {dims}')
    if math.prod(filter(None, dims)) * dtype.bitwidth > 8 * limits.LARGEST_TENSOR:
        raise ModelError(
            f'weight "{name}" of shape {dims} is too large: the limit is '
            f"{limits.LARGEST_TENSOR >> 40} TiB"
        )
    return (math.prod(dims) * dtype.bitwidth + 7) // 8
