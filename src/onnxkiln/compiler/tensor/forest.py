"""The tensor that an ensemble of decision trees gives, and the two layouts of its trees.

Trees test *keys*: unsigned integers in the order of the features that they stand for. A row goes
right where its key exceeds the threshold. The last column of the keys is 0.
"""

from typing import NamedTuple

from onnxkiln.base.specs import DType
from onnxkiln.compiler.tensor.core import Tensor
from onnxkiln.compiler.tensor.expr import Op
from onnxkiln.compiler.tensor.operations import Template

GROUP = 8  # Trees that are walked side by side, so that their loads overlap.
MASK_VECTORS = 4  # Vectors of rows that share each load of a test.
MASK_BITS = 32


class WalkLayout(NamedTuple):
    """For following one path through each tree.

    A node is two keys wide: a threshold, and then a column and the distance to its left child, each
    half as wide. The right child comes after the left. A leaf tests the last column and has
    distance 0, so a walk stays there. In place of a threshold it has the bits of its value or, if
    there are `vectors` of values for all targets, the number of its vector.
    """

    groups: Tensor  # [group, (depth, target, *roots)]. The last group only marks the end.
    nodes: Tensor
    vectors: Tensor | None
    deepest: int
    cycles: int  # For one row.


class MaskLayout(NamedTuple):
    """For applying every test to vectors of rows, as QuickScorer does.

    A row has a bit for each leaf of a tree, the leftmost highest, in words of MASK_BITS. A test
    that goes right clears the bits of its left subtree. The first bit that is left is the leaf.
    """

    targets: Tensor  # Where each one's trees end.
    trees: Tensor  # Where each one's words end. They are listed from right to left.
    words: Tensor  # [word, (where its tests end, its first leaf)]
    tests: Tensor  # [test, (column * rows of a block, threshold as signed, bits to keep)]
    leaves: Tensor
    cycles: int  # For one block of rows.


class Forest(Template):
    """`out[row, target]`: the leaves that a row of `keys` reaches, combined in order by `op`.

    Both layouts give the same bits. Blocks with few rows are walked even where there are masks.
    """

    def __init__(
        self,
        keys: Tensor,
        targets: int,
        dtype: DType,
        op: Op,
        walk: WalkLayout,
        masks: MaskLayout | None,
    ) -> None:
        tables = [table for table in (*walk, *(masks or ())) if isinstance(table, Tensor)]
        super().__init__(dtype, (keys.shape[0], targets), None, [keys, *tables])
        self.epilogue_extents = self.shape
        self.keys, self.targets, self.op, self.walk, self.masks = keys, targets, op, walk, masks
