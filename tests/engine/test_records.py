import struct

from onnxkiln.engine.records import Record, encode, replaced


class Leaf(Record):
    name: str
    is_set: bool


class Tree(Record):
    number: int
    leaves: tuple[Leaf | None, ...]
    by_name: dict[str, Leaf]
    texts: tuple[str, ...]
    data: memoryview
    missing: Leaf | None


TEXTS = ("", "naïve\0text", "a")
TREE = Tree(
    -(2**63), (Leaf("a", True), None), {"é": Leaf("", False)}, TEXTS, memoryview(b"\0\1"), None
)


def test_every_kind_of_field_comes_back_even_after_a_change():
    changed = replaced(Tree.read(memoryview(encode(TREE))), number=7)
    tree = Tree.read(memoryview(encode(changed)))
    assert (tree.number, tree.texts, bytes(tree.data), tree.missing) == (7, TEXTS, b"\0\1", None)
    assert (tree.leaves[0].name, tree.leaves[0].is_set, tree.leaves[1]) == ("a", True, None)
    assert [(key, leaf.is_set) for key, leaf in tree.by_name.items()] == [("é", False)]


def test_a_host_needs_only_the_order_of_the_fields():
    data = encode(TREE)
    number, leaves, count = struct.unpack_from("<qII", data)
    (leaf,) = struct.unpack_from("<I", data, leaves)
    name, length = struct.unpack_from("<II", data, leaf)
    assert (number, count, data[name : name + length + 1]) == (-(2**63), 2, b"a\0")
