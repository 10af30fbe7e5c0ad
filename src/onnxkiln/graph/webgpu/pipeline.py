"""The rewrites of `--for webgpu`, in their order."""

from collections.abc import Collection, Sequence

import onnx_ir as ir

from onnxkiln.base.errors import InputError
from onnxkiln.base.report import Rewrite
from onnxkiln.graph.passes import fold, noops
from onnxkiln.graph.rewriting.driver import MERGE_DUPLICATES, REMOVE_DEAD, Driver
from onnxkiln.graph.rewriting.rule import Pass, Rule
from onnxkiln.graph.webgpu.gather_nd import flatten_gather_nd
from onnxkiln.graph.webgpu.integers import integer_rules
from onnxkiln.graph.webgpu.kernels import DEFAULT_BUFFERS
from onnxkiln.graph.webgpu.opset import LOWER_OPSET, lower_opset
from onnxkiln.graph.webgpu.pools import pad_for_ceil_mode
from onnxkiln.graph.webgpu.sources import BOUND_INDICES, bound_indices, narrow_int64_inputs
from onnxkiln.graph.webgpu.spellings import spelling_rules, state_kernel_shape
from onnxkiln.graph.webgpu.trees import sum_to_adds, tree_rules

PASSES = {
    "pad_for_ceil_mode": "Turn a pool's ceil_mode, which JSEP refuses, into padding",
    LOWER_OPSET: "Lower the opset to 21, if that gains kernels and loses nothing",
    "sum_to_adds": "Turn Sum and Mean into Adds",
    "split_wide_nodes": "Turn wide Concat, Split, Max and Min into trees within the buffer limit",
    "state_kernel_shape": "Give convolutions the kernel_shape without which JSEP fails",
    BOUND_INDICES: "Clamp unbounded integers to the span that a later Clip or index leaves",
    "flatten_gather_nd": "Turn GatherND into a Gather with one int32 index",
    "narrow_integers": "Compute int64 in int32 or float32, where its range shows that to be exact",
    "spell_out": "Spell operators that one build lacks, such as Max, And and Mod, in others",
}

_FEWEST_BUFFERS = 3  # As many as an Add binds.

_TIDYING = (
    REMOVE_DEAD,
    MERGE_DUPLICATES,
    Pass("remove_noops", "", [noops.remove_cast_to_same_type], routine=True),
    Pass("fold_constants", "", [fold.fold_constant_node], routine=True),
)


def fit_webgpu(
    model: ir.Model,
    *,
    max_buffers: int = DEFAULT_BUFFERS,
    narrow_inputs: bool = False,
    skip: Collection[str] = frozenset(),
) -> list[Rewrite]:
    """Rewrite a cleaned-up model in place. Returns the rewrites that were made and declined.

    A clean-up afterwards would merge the trees again.
    """
    check_buffers(max_buffers)
    rewrites: list[Rewrite] = []

    def apply(**rules: Sequence[Rule]) -> None:
        passes = [Pass(name, PASSES[name], each) for name, each in rules.items()]
        wanted = [each for each in (*passes, *_TIDYING) if each.name not in skip]
        rewrites.extend(each for each in Driver(model, wanted).run() if each.name in rules)

    apply(pad_for_ceil_mode=[pad_for_ceil_mode])  # With ceil_mode, the opset cannot be lowered.
    if LOWER_OPSET not in skip:
        rewrites += lower_opset(model)
    if narrow_inputs:
        rewrites += narrow_int64_inputs(model)
    apply(
        sum_to_adds=[sum_to_adds],
        split_wide_nodes=tree_rules(max_buffers),
        state_kernel_shape=[state_kernel_shape],
    )
    if not {BOUND_INDICES, "narrow_integers"} & set(skip):
        rewrites += bound_indices(model)
    apply(flatten_gather_nd=[flatten_gather_nd])
    apply(narrow_integers=integer_rules(model))
    apply(spell_out=spelling_rules(model))
    return rewrites


def check_buffers(max_buffers: object) -> None:
    if not isinstance(max_buffers, int) or max_buffers < _FEWEST_BUFFERS:
        raise InputError(
            f"the limit on storage buffers must be at least {_FEWEST_BUFFERS}, not {max_buffers!r}"
        )
