"""What the two builds of ORT's WebGPU provider have kernels for.

"native" is the plugin and `onnxruntime-web/webgpu`; "jsep" is the default import of
onnxruntime-web. kernels.txt is generated. What ORT does not publish is written out here.
"""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib import resources

import onnx_ir as ir

from onnxkiln.graph.analysis.facts import Facts
from onnxkiln.graph.operators import Role, operator
from onnxkiln.graph.operators.schemas import schema

BUILDS = ("native", "jsep")

# The limits of a device that was requested with no options.
DEFAULT_BUFFERS = 8
LARGEST_BINDING = 128 * 2**20


@dataclass(frozen=True)
class Kernel:
    first: int
    last: int
    types: Mapping[str, frozenset[str]]  # By type parameter or, for some, by the input's name.


def reads_on_host(node: ir.Node, index: int) -> bool:
    """Whether an input is a shape, a size or a bound rather than a tensor on the GPU."""
    return bool(operator(node).role(index) & (Role.SIZE | Role.SCALAR))


def count_buffers(node: ir.Node) -> int:
    """The storage buffers that one shader for the whole node would bind."""
    inputs = sum(v is not None and not reads_on_host(node, i) for i, v in enumerate(node.inputs))
    return inputs + sum(bool(value.name) for value in node.outputs)


def runs_everywhere(op_type: str, dtype: ir.DataType) -> bool:
    """Whether both builds take this type as the operator's data, at some opset."""
    return all(takes(build, op_type, dtype) for build in BUILDS)


@functools.cache
def takes(build: str, op_type: str, dtype: ir.DataType) -> bool:
    for kernel in _table().get((build, op_type), ()):
        data = next((kernel.types[p] for p in ("T", "T1", "V") if p in kernel.types), None)
        if data is None or dtype.name.lower() in data:
            return True
    return False


def missing_kernel(build: str, node: ir.Node, facts: Facts) -> str | None:
    """Why this build has no kernel for the node. None if it has one."""
    operator = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
    kernels = _table().get((build, operator))
    if not kernels:
        return f"no kernel for {operator}"
    found = None if node.domain else schema(node.op_type, facts.opset)
    if found is not None:
        # ORT matches the opset in which the operator last changed, not that of the model.
        kernels = [kernel for kernel in kernels if kernel.first <= found.since <= kernel.last]
        if not kernels:
            return f"no kernel for {operator} as opset {found.since} defines it"
    bound = list(_bound_types(node, facts))
    refused = [
        next((name for slot, name in bound if name not in kernel.types.get(slot, {name})), None)
        for kernel in kernels
    ]
    if None in refused:
        return None
    return f"no kernel for {operator} with {'float32' if refused[0] == 'float' else refused[0]}"


def _bound_types(node: ir.Node, facts: Facts) -> Iterator[tuple[str, str]]:
    found = None if node.domain else schema(node.op_type, facts.opset)
    if found is None:
        if (dtype := facts[node.outputs[0]].dtype) is not None:
            yield "T", dtype.name.lower()
        return
    sides = (found.definition.inputs, node.inputs), (found.definition.outputs, node.outputs)
    for formals, values in sides:
        for formal, value in zip(formals, values, strict=False):
            if value is not None and (dtype := facts[value].dtype) is not None:
                yield formal.type_str, dtype.name.lower()
                yield formal.name, dtype.name.lower()


@functools.cache
def _table() -> dict[tuple[str, str], list[Kernel]]:
    table: dict[tuple[str, str], list[Kernel]] = {}
    _heading, *rows = resources.files(__package__).joinpath("kernels.txt").read_text().splitlines()
    for row in rows:
        build, operator, opsets, *slots = row.split()
        # "13+" is open, but covers only the definition of opset 13.
        first, _, last = opsets.rstrip("+").partition("-")
        pairs = (slot.split("=") for slot in slots)
        types = {parameter: frozenset(names.split(",")) for parameter, names in pairs}
        kernel = Kernel(int(first), int(last or first), types)
        table.setdefault((build, operator), []).append(kernel)
    return table
