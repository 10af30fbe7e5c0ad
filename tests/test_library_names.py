"""Run on the lowest releases, this finds a name that is too new even where no other test goes."""

import ast
import functools
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnx_ir as ir

import onnxkiln

LIBRARIES = {"np": np, "onnx": onnx, "ir": ir}


def test_every_name_that_we_take_from_a_library_exists():
    missing = set()
    for path in Path(onnxkiln.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            names = []
            while isinstance(node, ast.Attribute):
                names, node = [node.attr, *names], node.value
            if isinstance(node, ast.Name) and node.id in LIBRARIES:
                try:
                    functools.reduce(getattr, names, LIBRARIES[node.id])
                except AttributeError:
                    missing.add(f"{path.name}: {'.'.join([node.id, *names])}")
    assert not missing
