"""Regenerate the table of WebGPU kernels: `python -m scripts.webgpu_kernels`.

The native build's rows are the plugin's own kernel definitions. JSEP publishes only operators and
opsets, so its types are found by having it place a one-node model of each type in Chromium.
Run `.ci/webgpu-setup` first.
"""

import json
import re
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

import onnx
from onnx import helper
from onnx.defs import OpSchema
from onnxruntime.capi import _pybind_state

from tests.support.browsers import PACKAGES
from tests.support.webgpu import WebRuntime, plugin_device, web_runtime

TABLE = Path(__file__).parents[1] / "src" / "onnxkiln" / "graph" / "webgpu" / "kernels.txt"
PACKAGE = PACKAGES / "onnxruntime-web"
DOMAINS = {"": "", "ai.onnx": "", "com.microsoft": "com.microsoft."}
TYPES = ["float", "float16", "int32", "uint32", "int64", "int16", "int8", "uint8", "bool", "double"]
REQUIRED = {"axis": 0, "blocksize": 2, "equation": "i->i", "kernel_shape": [2, 2]}


def native_rows() -> list[str]:
    rows = set()
    for kernel in _pybind_state.get_registered_ep_kernel_defs(plugin_device().ep_name):
        if kernel.domain in DOMAINS:
            first, last = kernel.version_range
            opsets = f"{first}+" if last > 1000 else f"{first}-{last}"
            types = {
                parameter: [name.removeprefix("tensor(").removesuffix(")") for name in names]
                for parameter, names in kernel.type_constraints.items()
            }
            rows.add(_row("native", DOMAINS[kernel.domain] + kernel.op_name, opsets, types))
    return sorted(rows)


def jsep_rows(runtime: WebRuntime) -> Iterator[str]:
    listing = (PACKAGE / "docs" / "webgpu-operators.md").read_text()
    for operator, cell in re.findall(r"^\| (\w+) \| ([^|]+) \|", listing, re.MULTILINE):
        for domain, spans in re.findall(r"([\w.]+)\(([^)]+)\)", cell):
            if domain not in DOMAINS:
                continue
            opsets = [
                span if span[-1] == "+" or "-" in span else f"{span}-{span}"
                for span in spans.split(",")
            ]
            types = {}
            if domain == "ai.onnx" and onnx.defs.has(operator):
                newest = int(re.split(r"[-+]", opsets[-1])[0])
                types = _placed_types(runtime, onnx.defs.get_schema(operator, newest))
            yield from (_row("jsep", DOMAINS[domain] + operator, span, types) for span in opsets)


def _placed_types(runtime: WebRuntime, schema: OpSchema) -> dict[str, list[str]]:
    """Vary one type parameter at a time. A parameter that cannot be probed is left open."""
    allowed = {
        constraint.type_param_str: [
            name for name in TYPES if f"tensor({name})" in constraint.allowed_type_strs
        ]
        for constraint in schema.type_constraints
    }
    usual = {parameter: names[0] for parameter, names in allowed.items()}
    if schema.name == "DequantizeLinear":
        usual["T1"] = "int8"
    varied = {formal.type_str for formal in _needed_inputs(schema)} & set(allowed)
    found = {
        parameter: [
            name
            for name in allowed[parameter]
            if runtime.run(_one_node(schema, usual | {parameter: name})).on_cpu == []
        ]
        for parameter in sorted(varied | ({"T2"} if schema.name == "Cast" else set()))
    }
    return {parameter: names for parameter, names in found.items() if names}


def _needed_inputs(schema: OpSchema) -> list[OpSchema.FormalParameter]:
    optional = OpSchema.FormalParameterOption.Optional
    return [formal for formal in schema.inputs if formal.option != optional]


def _one_node(schema: OpSchema, types: dict[str, str]) -> onnx.ModelProto:
    def code(type_str: str) -> int:
        name = types.get(type_str) or type_str.removeprefix("tensor(").removesuffix(")")
        return onnx.TensorProto.DataType.Value(name.upper())

    inputs = [
        helper.make_tensor_value_info(formal.name, code(formal.type_str), None)
        for formal in _needed_inputs(schema)
    ]
    attributes = {
        name: REQUIRED[name]
        for name, attribute in schema.attributes.items()
        if attribute.required and name in REQUIRED
    }
    if schema.name == "Cast":
        attributes["to"] = code("T2")
    if schema.name == "Split":
        attributes["num_outputs"] = 1
    node = helper.make_node(schema.name, [i.name for i in inputs], ["result"], **attributes)
    graph = helper.make_graph([node], "probe", inputs, [onnx.ValueInfoProto(name="result")])
    opsets = [helper.make_opsetid("", max(schema.since_version, 7))]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def _row(build: str, operator: str, opsets: str, types: dict[str, list[str]]) -> str:
    slots = (f"{parameter}={','.join(sorted(types[parameter]))}" for parameter in sorted(types))
    return " ".join([build, operator, opsets, *slots])


def main() -> None:
    web = json.loads((PACKAGE / "package.json").read_text())["version"]
    heading = (
        f"# Written by scripts/webgpu_kernels.py from onnxruntime-ep-webgpu "
        f"{version('onnxruntime-ep-webgpu')} and onnxruntime-web {web}."
    )
    with web_runtime("jsep") as runtime:
        TABLE.write_text("\n".join([heading, *native_rows(), *jsep_rows(runtime), ""]))


if __name__ == "__main__":
    main()
