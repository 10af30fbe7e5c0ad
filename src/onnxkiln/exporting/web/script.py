"""Writes the JavaScript of a web export: the modules in `js/` as one file, and its types.

Those modules import what is particular to the model from `model.js`, which this file generates.
"""

import base64
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import onnxkiln
from onnxkiln.base.specs import TensorSpec
from onnxkiln.engine.checksum import FACTOR, folded
from onnxkiln.engine.header import Header
from onnxkiln.exporting import weights
from onnxkiln.exporting.layout import record_kinds, runtime_constants
from onnxkiln.exporting.wrapper import MARK as WRAPPER_MARK
from onnxkiln.targets.manifest import Interface

MARK = "// A model that onnxkiln exported"

_SOURCES = Path(__file__).with_name("js")
# Each comes after those that it imports.
_MODULES = (
    "tensor",
    "header",
    "heap",
    "files",
    "workers",
    "engine",
    "proxy",
    "arguments",
    "session",
)
_IMPORT_OR_EXPORT = re.compile(r'^import [^;]* from "\./\w+\.js";\n|^export ', re.MULTILINE)
# Without them, the script is a third smaller.
_COMMENT_OR_INDENT = re.compile(r"^ *(?:(?://|/\*\*|\*[ /]).*)?\n|^ +", re.MULTILINE)
_EXPORTS = """
export { InferenceSession, Tensor, env };
export default { InferenceSession, Tensor, env };
"""
_ALIAS = """
// The target for a bundler's alias of "onnxruntime-web/webgpu". The bundler sees the import below,
// so other models still find the real package.
import {{ env }} from "./{name}.mjs";

env.fallback = () => import("onnxruntime-web");
export * from "./{name}.mjs";
export {{ default }} from "./{name}.mjs";
"""
# How much further than in ours the identifier may lie in another release's NAME.onnx.
_WRAPPER_SLACK = 1 << 16


class WebBuild(NamedTuple):
    file_name: str
    probe: bytes | None  # A module whose `probe()` gives 1 where this build runs rightly.


class WeightsSummary(NamedTuple):
    stamp: bytes
    size: int
    checksums: Sequence[int]


def script_files(
    name: str,
    interface: Interface,
    header: Header,
    builds: Sequence[WebBuild],
    summary: WeightsSummary,
    wrapper: bytes,
) -> dict[str, str]:
    """The text of each file, by name. The best build comes first, and `wrapper` is NAME.onnx."""
    modules = "\n".join((_SOURCES / f"{each}.js").read_text("utf-8") for each in _MODULES)
    host = re.sub(r"(?<=\./)NAME|(?<=onnxkiln )NAME", name, _IMPORT_OR_EXPORT.sub("", modules))
    host = _COMMENT_OR_INDENT.sub("", host)
    model = _model(name, interface, header, builds, summary, wrapper)
    outputs = "".join(
        f'  readonly {json.dumps(spec.name)}: Tensor<"{_type(spec)}">;\n'
        for spec in interface.outputs
    )
    types = (_SOURCES / "types.d.ts").read_text("utf-8")
    texts = {
        "mjs": "\n".join([model, _constants(host), host, _EXPORTS]),
        "d.ts": f"{types}\ninterface Outputs {{\n{outputs}}}\n",
        "alias.mjs": _ALIAS.format(name=name).lstrip(),
    }
    # TypeScript looks for the types of NAME.mjs under this name only.
    texts["d.mts"] = texts["d.ts"]
    return {f"{name}.{suffix}": f"{MARK}: {name}\n{text}" for suffix, text in texts.items()}


def _model(
    name: str,
    interface: Interface,
    header: Header,
    builds: Sequence[WebBuild],
    summary: WeightsSummary,
    wrapper: bytes,
) -> str:
    states = header.stream.states if header.stream else ()
    fed, feeding = {state.input for state in states}, {state.output for state in states}
    inputs = [
        _spec(spec) | {"optional": spec.optional, "isState": number in fed}
        for number, spec in enumerate(interface.inputs)
    ]
    outputs = [
        _spec(spec) | {"isState": number in feeding, "keys": interface.map_keys.get(spec.name)}
        for number, spec in enumerate(interface.outputs)
    ]
    identifier = re.search(WRAPPER_MARK.encode() + rb"[0-9a-f]+", wrapper)
    assert identifier
    checksum = folded(summary.checksums)
    stored = f'size: {summary.size}, stamp: "{summary.stamp.hex()}", checksum: {checksum}n'
    probes = [json.dumps(each.probe and base64.b64encode(each.probe).decode()) for each in builds]
    listed = [
        f"{{ {_file(b.file_name)}, probe: {x} }}" for b, x in zip(builds, probes, strict=True)
    ]
    fields = {
        "name": json.dumps(name),
        "version": json.dumps(onnxkiln.__version__),
        "identifier": json.dumps(identifier[0].decode()),
        "identifierEnd": identifier.end() + _WRAPPER_SLACK,
        "inputs": json.dumps(inputs),
        "outputs": json.dumps(outputs),
        "weights": f"{{ {_file(f'{name}.weights')}, {stored} }}",
        "builds": f"[{', '.join(listed)}]",
    }
    return "const MODEL = {\n" + "".join(f"  {key}: {x},\n" for key, x in fields.items()) + "};"


def _file(name: str) -> str:
    """Bundlers find a file by exactly this form of its URL."""
    return f'name: "{name}", url: () => new URL("./{name}", import.meta.url)'


def _spec(spec: TensorSpec) -> dict[str, object]:
    shape = ["" if size is None else size for size in spec.shape or ()]
    return {"name": spec.name, "type": _type(spec), "shape": shape}


def _type(spec: TensorSpec) -> str:
    return "string" if spec.dtype.hasobject else spec.dtype.name


def _constants(host: str) -> str:
    """The runtime's constants and the fields of its records, as far as the host names them."""
    constants = runtime_constants()
    used = {name: constants[name] for name in sorted({*re.findall(r"\bABI\.(\w+)", host)})}
    fields = {name: [*kind.kinds] for name, kind in record_kinds().items() if f'"{name}"' in host}
    return (
        f"const ABI = {json.dumps(used)};\n"
        f"const FIELDS = {json.dumps(fields)};\n"
        f'const MAGIC = "{weights.MAGIC.hex()}";\n'
        f"const CHECKSUM_FACTOR = {FACTOR}n;\n"
    )
