"""What a target is given to prepare a model, and what it gives back. Only the child imports it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxkiln.base.cpu import Cpu
from onnxkiln.base.options import Formats, Options
from onnxkiln.base.report import Rewrite
from onnxkiln.graph.analysis.appends import state_layout
from onnxkiln.graph.analysis.decoder import describe_decoder
from onnxkiln.graph.analysis.padding import find_padding
from onnxkiln.graph.analysis.rows import rows_dependent
from onnxkiln.graph.operators import is_random
from onnxkiln.graph.signature import input_specs, map_keys, output_specs
from onnxkiln.targets.manifest import Interface


@dataclass(frozen=True)
class Job:
    """`source` is an .onnx file with its external data beside it. `progress` takes 0 to 1."""

    source: Path
    options: Options
    progress: Callable[[float], None]
    keep_float32: frozenset[str] = frozenset()  # Nodes that a lower precision must leave alone.
    finer_int8: bool = False  # The target's slower and more exact form of 8-bit products.
    stand_in: Cpu | None = None  # Build for this CPU in place of the one that the options name.


@dataclass(frozen=True)
class Built:
    """A target's account of what it wrote. It holds no graph, so the weights are freed."""

    interface: Interface
    rewrites: Sequence[Rewrite] = ()  # Made and declined.
    precision: str = "f32"
    kept_in_float32: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    details: Mapping[str, Any] = field(default_factory=dict)  # JSON, for `open_runner`.
    narrowed: tuple[str, ...] = ()  # Nodes in lower precision that `keep_float32` may name.
    formats: Formats = field(default_factory=dict)  # Of those, and of the nodes that were kept.
    has_finer_int8: bool = False  # Whether `Job.finer_int8` could change it.
    delegated: tuple[Rewrite, ...] = ()


def interface_of(model: ir.Model) -> Interface:
    """Describe a cleaned-up model as a session presents it."""
    mixes_rows = rows_dependent(model)
    return Interface(
        inputs=tuple(input_specs(model)),
        outputs=tuple(output_specs(model)),
        metadata=dict(model.metadata_props),
        about={
            "producer_name": model.producer_name or "",
            "graph_name": model.graph.name or "",
            "domain": model.domain or "",
            "description": model.doc_string or "",
            "graph_description": model.graph.doc_string or "",
            "version": model.model_version or 0,
        },
        rows_dependent=mixes_rows,
        padding=find_padding(model, mixes_rows),
        map_keys=map_keys(model),
        is_seeded=any("seed" in n.attributes and is_random(n) for n in model.graph.all_nodes()),
        state=state_layout(model),
        decoder=describe_decoder(model),
    )
