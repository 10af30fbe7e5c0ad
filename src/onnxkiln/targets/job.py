"""What a target is given to prepare a model, and what it gives back. Only the child imports it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxkiln.base.cpu import Cpu
from onnxkiln.base.formats import Format, FormatPlan, Formats, Precision
from onnxkiln.base.options import Options
from onnxkiln.base.report import Rewrite
from onnxkiln.graph.analysis.appends import state_layout
from onnxkiln.graph.analysis.decoder import describe_decoder
from onnxkiln.graph.analysis.padding.proof import find_padding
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
    plan: FormatPlan | None = None  # The formats to build in. If None, the target chooses them.
    exact_int8: bool = False  # Keep ONNX Runtime from the 8-bit kernels whose sums can saturate.
    stand_in: Cpu | None = None  # Build for this CPU in place of the one that the options name.

    def between(self, start: float, end: float) -> "Job":
        """The same job, whose progress from 0 to 1 is this job's from `start` to `end`."""
        return replace(self, progress=lambda share: self.progress(start + (end - start) * share))


@dataclass(frozen=True)
class Built:
    """A target's account of what it wrote. It holds no graph, so the weights are freed."""

    interface: Interface
    rewrites: Sequence[Rewrite] = ()  # Made and declined.
    precision: Precision = Precision.F32
    warnings: tuple[str, ...] = ()
    details: Mapping[str, Any] = field(default_factory=dict)  # JSON, for `open_runner`.
    plan: FormatPlan = field(default_factory=FormatPlan)  # What was asked of each layer.
    formats: Formats = field(default_factory=dict)  # What each layer got, where a plan controls it.
    source_formats: Formats = field(default_factory=dict)  # The plan, as a .kiln file stores it.
    tolerance: float | None = None  # What its check allows by default, if not the usual.
    may_saturate: bool = False  # Whether `Job.exact_int8` could change its answers.
    delegated: tuple[Rewrite, ...] = ()

    @property
    def narrowed(self) -> tuple[str, ...]:
        return tuple(name for name, own in self.formats.items() if own is not Format.F32)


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
