"""Everything that a warm start knows about a prepared model, and its form as JSON."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from onnxkiln.base.decoder import DecoderSpec, InputRole
from onnxkiln.base.formats import Formats, Precision
from onnxkiln.base.options import decode_formats, dtype_named
from onnxkiln.base.padding import Padding
from onnxkiln.base.report import Check, Report, Rewrite
from onnxkiln.base.specs import TensorSpec
from onnxkiln.base.state import Append, InPlace, SlidingWindow, StateLayout

_LISTS_OF_REWRITES = ("rewrites", "declined", "delegated")


class Interface(NamedTuple):
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    metadata: Mapping[str, str]
    about: Mapping[str, Any]  # The fields of ONNX Runtime's ModelMetadata.
    rows_dependent: str | None  # Why rows of a batch may affect each other, if they may.
    state: StateLayout = StateLayout()
    decoder: DecoderSpec | None = None
    in_place: InPlace | None = None
    padding: Padding | str | None = None  # How runs skip it or, while preparing, why they cannot.
    map_keys: Mapping[str, list[Any]] = {}  # Of each output that is a list of maps with fixed keys.
    is_seeded: bool = False  # Whether its runs go through a series of random draws from a seed.


class Manifest(NamedTuple):
    interface: Interface
    report: Report
    facts: Mapping[str, Any]  # The target's facts at the time of preparing.
    details: Mapping[str, Any]  # What the target needs to open its files.
    formats: Formats | None = None  # Those that samples chose, by source node. For .kiln files.


def encode_manifest(manifest: Manifest) -> dict[str, Any]:
    interface, report = manifest.interface, manifest.report
    return manifest._asdict() | {
        "interface": interface._asdict()
        | {
            "inputs": [_encode_spec(spec) for spec in interface.inputs],
            "outputs": [_encode_spec(spec) for spec in interface.outputs],
        },
        "report": vars(report)
        | {"check": vars(report.check)}
        | {kind: [*map(vars, getattr(report, kind))] for kind in _LISTS_OF_REWRITES},
    }


def decode_manifest(fields: Mapping[str, Any]) -> Manifest:
    interface, report = dict(fields["interface"]), _with_tuples(fields["report"])
    for side in ("inputs", "outputs"):
        interface[side] = tuple(_decode_spec(spec) for spec in interface[side])
    state = StateLayout._make(interface["state"])
    interface["state"] = state._replace(appends=tuple(map(Append._make, state.appends)))
    if interface["decoder"]:
        decoder = DecoderSpec._make(interface["decoder"])
        roles = {name: InputRole(role) for name, role in decoder.roles.items()}
        interface["decoder"] = decoder._replace(roles=roles)
    if in_place := interface.get("in_place"):
        dtypes, growth, window, halved = in_place
        window = window and SlidingWindow._make(window)
        interface["in_place"] = InPlace(dtypes, growth, window, halved)
    if padding := interface.get("padding"):
        interface["padding"] = Padding._make(padding)
    for kind in _LISTS_OF_REWRITES:
        report[kind] = tuple(Rewrite(**_with_tuples(rewrite)) for rewrite in report[kind])
    report["check"] = Check(**_with_tuples(report["check"]))
    report["precision"] = Precision(report["precision"])
    report["formats"] = decode_formats(report["formats"])
    return Manifest(**fields)._replace(
        interface=Interface(**interface),
        report=Report(**report),
        formats=decode_formats(fields["formats"]),
    )


def _with_tuples(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()
    }


def _encode_spec(spec: TensorSpec) -> dict[str, Any]:
    return vars(spec) | {"dtype": spec.dtype.name}


def _decode_spec(fields: Mapping[str, Any]) -> TensorSpec:
    return TensorSpec(**_with_tuples({**fields, "dtype": dtype_named(fields["dtype"])}))
