"""What import-linter's layers leave open: no cycle within a package, wherever the imports stand."""

import ast
import graphlib
from pathlib import Path

import onnxkiln


def imports(node):
    """Those in functions count, and those that only a type checker sees do not."""
    if isinstance(node, ast.ImportFrom):
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports(child)


def test_no_module_imports_itself_through_others():
    package = Path(onnxkiln.__file__).parent
    files = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): path
        for path in package.rglob("*.py")
    }
    graph = {
        module: {
            name if name in files else name.rpartition(".")[0]
            for name in imports(ast.parse(path.read_bytes()))
        }
        for module, path in files.items()
    }
    assert list(graphlib.TopologicalSorter(graph).static_order())  # A cycle raises, and is named.
