"""The clean-up that every target and `optimize` begin with."""

import difflib
from collections.abc import Collection, Iterable

import onnx_ir as ir

from onnxkiln.base.errors import InputError
from onnxkiln.base.options import COMPILER_STEPS
from onnxkiln.base.padding import SKIP_PADDING
from onnxkiln.base.report import Rewrite
from onnxkiln.graph.analysis.facts import refuse_oversized
from onnxkiln.graph.passes import (
    activations,
    affine,
    corrections,
    fold,
    gathers,
    needed_rows,
    noops,
    normalization,
    pads,
    reshapes,
    slices,
    transposes,
)
from onnxkiln.graph.rewriting.driver import MERGE_DUPLICATES, REMOVE_DEAD, Driver
from onnxkiln.graph.rewriting.rule import Pass
from onnxkiln.graph.signature import Shapes, annotate_outputs, pin_shapes

# It cannot be skipped: everything after it, in every target, knows constants only as initializers.
_STORE_CONSTANTS = Pass("store_constants", "", [fold.store_constant], routine=True)

# A node is offered to the rules in this order.
_PASSES = (
    REMOVE_DEAD,
    MERGE_DUPLICATES,
    Pass(
        "fold_shapes",
        "Replace shape arithmetic by constants where sizes are fixed or can be copied",
        [
            fold.fold_known_elements,
            reshapes.fold_reshape_target,
            reshapes.fold_expand_target,
            reshapes.fold_unsqueeze_into_gather,
        ],
        routine=True,
    ),
    Pass(
        "remove_noops",
        "Remove nodes that do nothing, such as Identity, Dropout and x * 1",
        [
            noops.remove_single_input,
            noops.remove_single_split,
            noops.remove_dropout,
            noops.remove_cast_to_same_type,
            noops.remove_same_shape,
            noops.remove_whole_slice,
            noops.remove_gather_of_everything,
            noops.remove_empty_pad,
            noops.remove_transpose_in_order,
            noops.remove_pool_of_one,
            noops.remove_neutral_arithmetic,
            noops.remove_repeat,
            noops.remove_decided_where,
            noops.remove_empty_parts,
            noops.remove_needless_expand,
        ],
        routine=True,
    ),
    Pass(
        "fold_constants",
        "Compute nodes whose inputs are constants, unless the file would grow",
        [fold.fold_constant_node],
        routine=True,
    ),
    Pass(
        "inline_branches",
        "Replace an If whose condition is constant by its branch",
        [fold.inline_taken_branch],
    ),
    Pass(
        "merge_casts",
        "Merge Casts where the first loses nothing",
        [noops.resolve_cast_like, noops.merge_casts],
    ),
    Pass(
        "merge_transposes",
        "Merge and cancel Transposes",
        [
            transposes.merge_transposes,
            transposes.cancel_transposes_around_unary,
            transposes.transpose_without_reshapes,
        ],
    ),
    Pass(
        "merge_reshapes",
        "Merge chains of Reshape, Flatten, Squeeze and Unsqueeze",
        [reshapes.cancel_reshapes, reshapes.merge_unsqueezes, reshapes.merge_reshapes],
    ),
    Pass(
        "gather_as_view",
        "Replace a GatherND that only counts through its table by an Unsqueeze",
        [gathers.gather_grid_as_view],
    ),
    Pass("merge_slices", "Merge chains of Slices", [slices.merge_slices]),
    Pass(
        "merge_concats",
        "Flatten nested Concats, and cancel a Split against its Concat",
        [slices.cancel_split, slices.merge_concats],
    ),
    Pass(
        "fuse_layer_norm",
        "Recognise a spelled-out LayerNormalization",
        [normalization.fuse_layer_norm, normalization.extend_layer_norm],
    ),
    Pass(
        "fuse_rms_norm",
        "Recognise a spelled-out RMSNormalization",
        [normalization.fuse_rms_norm, normalization.extend_rms_norm],
    ),
    Pass("fuse_gelu", "Recognise a spelled-out Gelu, by erf or by tanh", [activations.fuse_gelu]),
    Pass(
        "fuse_softmax",
        "Recognise a spelled-out Softmax or LogSoftmax",
        [normalization.fuse_softmax],
    ),
    Pass(
        "fuse_hard_swish",
        "Recognise a spelled-out HardSwish",
        [activations.fuse_hard_swish],
        native=False,
    ),
    Pass(
        "fold_batch_norm",
        "Fold BatchNormalization into the Conv, ConvTranspose or Gemm before it",
        [affine.fold_batch_norm],
    ),
    Pass(
        "fold_scale_and_shift",
        "Fold a constant scale or shift into the Conv or ConvTranspose before it",
        [affine.fold_scale_or_shift],
    ),
    Pass("fold_pads", "Fold a Pad into the Conv or pool after it", [pads.fold_pad]),
    Pass(
        "compute_needed_rows",
        "On native, compute only the rows that a later Slice or Gather takes",
        [needed_rows.compute_needed_rows],
    ),
    Pass(
        "fuse_gemm",
        "Make one Gemm of a MatMul of matrices, its Transposes and its bias",
        [affine.fuse_bias, affine.fuse_transpose],
        native=False,
    ),
)

PASSES = {each.name: each.description for each in _PASSES}


def clean_up(
    model: ir.Model,
    *,
    shapes: Shapes | None = None,
    skip: Collection[str] = frozenset(),
    portable: bool = True,
) -> list[Rewrite]:
    """Pin `shapes` and rewrite in place. Returns the rewrites that were made and declined.

    Unless `portable`, the result is for the native compiler: it may hold fused operators that its
    opset lacks, and keeps its MatMuls and computed Reshapes. Names in `skip` that are no passes of
    the clean-up are left to the caller.
    """
    pin_shapes(model, shapes or {})
    wanted = [each for each in _PASSES if each.name not in skip and (portable or each.native)]
    rewrites = corrections.correct_nodes(model)
    driver = Driver(model, [_STORE_CONSTANTS, *wanted], portable=portable)
    rewrites += driver.run()
    refuse_oversized(model, driver.facts)
    annotate_outputs(model, driver.facts)
    return rewrites


def check_skip(skip: Iterable[str], others: Iterable[str] = ()) -> None:
    """Raise InputError for a name that is neither a pass of the clean-up nor among `others`."""
    known = [*PASSES, *COMPILER_STEPS, SKIP_PADDING, *others]
    for name in sorted(set(skip) - set(known)):
        close = difflib.get_close_matches(name, known, 1)
        advice = f'Did you mean "{close[0]}"?' if close else f"The passes are {', '.join(known)}."
        raise InputError(f'there is no pass "{name}" to skip. {advice}')
