"""Everything that would go wrong with a model on a WebGPU device, found without one."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import onnx_ir as ir

from onnxkiln.graph.analysis.facts import Facts, infer_model
from onnxkiln.graph.analysis.ranges import Ranges, find_spans
from onnxkiln.graph.fact import Fact
from onnxkiln.graph.intervals import INT32
from onnxkiln.graph.nodes import attribute, operand, operands, tensors
from onnxkiln.graph.webgpu.kernels import BUILDS, LARGEST_BINDING, count_buffers, reads_on_host
from onnxkiln.graph.webgpu.placement import nodes_on_cpu, running_nodes
from onnxkiln.sizes.dims import symbols

Kind = Literal["wrong", "fails", "cpu"]


@dataclass(frozen=True)
class Finding:
    """A node that is silently wrong, fails, or falls back to the CPU, in the builds named."""

    kind: Kind
    node: str
    operator: str
    builds: tuple[str, ...]
    reason: str


@dataclass(frozen=True)
class Audit:
    """How a model fits a device. Nodes that ONNX Runtime folds away at load are left out."""

    findings: tuple[Finding, ...]
    buffers: dict[str, int]  # The storage buffers of each node.
    max_buffers: int
    oversized: dict[str, int]  # Tensors over the binding limit, with their bytes.
    int64: tuple[str, ...]  # Inputs and computed tensors that are still int64.
    unsized: int  # How many tensors have a free size, and so may pass the limit unseen.
    features: tuple[str, ...] = ()  # What the device must have been requested with.

    @property
    def passed(self) -> bool:
        return not self.findings

    def __bool__(self) -> bool:
        return self.passed

    def on_cpu(self, build: str = "native") -> list[str]:
        """The nodes that "native" or "jsep" would run on the CPU."""
        return [f.node for f in self.findings if f.kind == "cpu" and build in f.builds]


def audit_model(model: ir.Model, max_buffers: int) -> Audit:
    facts = infer_model(model)
    running = running_nodes(model, facts)
    on_cpu = {build: nodes_on_cpu(running, build, facts) for build in BUILDS}
    truncated, selecting = _truncated_casts(model, facts), _indexed_by_nonzero(running, facts)
    findings = []
    for node in running:
        builds: dict[tuple[Kind, str], list[str]] = {}
        for build in BUILDS:
            faults: list[tuple[Kind, str]] = list(_faults(node, build, max_buffers, facts))
            if build == "jsep" and node in selecting:
                faults.append(("fails", "its kernel refuses no indices, which NonZero may give"))
            if node in truncated:
                faults.append(("wrong", "its result may need more than the 32 bits that it keeps"))
            if node in on_cpu[build]:
                faults = [("cpu", on_cpu[build][node])]
            for fault in faults:
                builds.setdefault(fault, []).append(build)
        findings += [
            Finding(kind, str(node.name), node.op_type, tuple(names), reason)
            for (kind, reason), names in builds.items()
        ]
    bound = {value: facts[value] for node in running for value in tensors(node)}
    computed = {value for node in running for value in node.outputs}
    return Audit(
        findings=tuple(sorted(findings, key=lambda f: ("wrong", "fails", "cpu").index(f.kind))),
        buffers={str(node.name): count_buffers(node) for node in running},
        max_buffers=max_buffers,
        oversized={str(v.name): _bytes(f) for v, f in bound.items() if _bytes(f) > LARGEST_BINDING},
        int64=tuple(
            str(value.name)
            for value, fact in bound.items()
            if fact.dtype == ir.DataType.INT64 and (value in computed or value.is_graph_input())
        ),
        unsized=sum(fact.static_shape is None for fact in bound.values()),
        features=required_features(model, facts),
    )


def required_features(model: ir.Model, facts: Facts) -> tuple[str, ...]:
    types = {facts[value].dtype for node in model.graph.all_nodes() for value in tensors(node)}
    return ("shader-f16",) if ir.DataType.FLOAT16 in types else ()


def _faults(
    node: ir.Node, build: str, max_buffers: int, facts: Facts
) -> Iterator[tuple[Kind, str]]:
    """What goes wrong if this build runs the node on the GPU."""
    if (count := count_buffers(node)) > max_buffers and node.op_type != "If":
        reason = f"it binds {count} storage buffers, and the limit is {max_buffers}"
        if node.op_type in ("Concat", "Max", "Min"):
            yield "fails", f"{reason}; only recent releases work around that"
        else:
            yield "wrong" if build == "jsep" else "fails", reason
    for value in tensors(node):
        if _bytes(facts[value]) > LARGEST_BINDING:
            size = f"{_bytes(facts[value]) / 2**20:.0f} MiB"
            yield "fails", f'"{value.name}" takes {size}, and a binding holds 128 MiB'
    if build == "jsep" and not node.domain and operands(node):
        yield from _jsep_faults(node, len(facts[operands(node)[0]].shape or ()))


def _jsep_faults(node: ir.Node, rank: int) -> Iterator[tuple[Kind, str]]:
    if node.op_type == "GatherND" and rank > 4:
        yield "wrong", "its shader does not compile for data of rank 5 or more, and leaves zeros"
    elif node.op_type == "Conv" and not (
        "kernel_shape" in node.attributes
        or {"dilations", "pads", "strides"} <= set(node.attributes)
    ):
        yield "fails", "without kernel_shape it has no defaults for its other attributes"
    elif node.op_type in ("AveragePool", "MaxPool") and attribute(node, "ceil_mode", 0):
        yield "fails", "its kernel refuses ceil_mode"
    elif node.op_type in ("AveragePool", "ConvTranspose", "MaxPool") and rank > 4:
        yield "fails", "its kernel takes at most two spatial axes"


def _truncated_casts(model: ir.Model, facts: Facts) -> set[ir.Node]:
    """Casts of floats to int64 in which numbers beyond int32 can both occur and matter."""
    ranges = Ranges(facts)
    spans = find_spans(model, ranges)
    return {
        node
        for node in model.graph.all_nodes()
        if node.op_type == "Cast"
        and attribute(node, "to") == ir.DataType.INT64
        and facts[operand(node, 0)].dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16)
        and not ranges[result := node.outputs[0]].within(INT32)
        and not (result in spans and spans[result].within(INT32))
        and (result.is_graph_output() or not _only_sizes(result))
    }


def _indexed_by_nonzero(nodes: list[ir.Node], facts: Facts) -> set[ir.Node]:
    """GatherND and ScatterND nodes that may be given no indices at all, as `x[mask]` may."""
    counts = symbols(
        *(size for n in nodes if n.op_type == "NonZero" for size in facts[n.outputs[0]].shape or ())
    )
    return {
        node
        for node in nodes
        if node.op_type in ("GatherND", "ScatterND")
        and not counts.isdisjoint(symbols(*facts[operand(node, 1)].shape or ()))
    }


def _only_sizes(value: ir.Value) -> bool:
    return all(reads_on_host(node, index) for node, index in value.uses())


def _bytes(fact: Fact) -> int:
    """0 if the size is not known."""
    if fact.static_shape is None or fact.dtype in (None, ir.DataType.STRING):
        return 0
    return math.prod(fact.static_shape) * fact.dtype.bitwidth // 8
