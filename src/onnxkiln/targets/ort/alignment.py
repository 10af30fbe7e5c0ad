"""Lays out the weights that ONNX Runtime saved so that every region can be mapped.

It pads only its large regions, so one tensor of odd length shifts those after it, and kernels that
use aligned loads then fault. A packed region that is aligned less than its kernel likes is copied
into private memory, so whatever fills a page starts on one.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import onnx

_CACHE_LINE = 64
_PAGE = 4096
_CHUNK = 2**24


def align_weights(model: onnx.ModelProto, aligned: Path) -> None:
    """Copy every external region, from files beside `aligned`, into it. Point the model there."""
    moved: dict[tuple[str, str, str], str] = {}
    with aligned.open("wb") as target:

        def move(location: str, offset: str, length: str) -> str:
            if (location, offset, length) not in moved:
                start = _append(target, aligned.parent / location, int(offset), int(length))
                moved[location, offset, length] = str(start)
            return moved[location, offset, length]

        for graph in nested_graphs(model.graph):
            _drop_repeats(graph)
            for tensor in graph.initializer:
                entries = {entry.key: entry for entry in tensor.external_data}
                if not entries:
                    continue
                file, entries["location"].value = entries["location"].value, aligned.name
                offset = entries["offset"]
                offset.value = move(file, offset.value, entries["length"].value)
                for key, entry in entries.items():
                    if key.startswith("prepacked"):  # name|offset;length;checksum|offset;...
                        name, *regions = entry.value.split("|")
                        fields = (region.split(";") for region in regions)
                        placed = (
                            ";".join([move(file, at, n), n, *rest]) for at, n, *rest in fields
                        )
                        entry.value = "|".join([name, *placed])


def _drop_repeats(graph: onnx.GraphProto) -> None:
    """Older releases add a subgraph's saved weights after the ones that they were given."""
    last = {tensor.name: at for at, tensor in enumerate(graph.initializer)}
    for at in reversed(range(len(graph.initializer))):
        if last[graph.initializer[at].name] != at:
            del graph.initializer[at]


def _append(target: BinaryIO, source: Path, offset: int, length: int) -> int:
    target.write(bytes(-target.tell() % (_PAGE if length >= _PAGE else _CACHE_LINE)))
    start = target.tell()
    with source.open("rb") as file:
        file.seek(offset)
        for done in range(0, length, _CHUNK):
            target.write(file.read(min(_CHUNK, length - done)))
    return start


def nested_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """The graph, and then all that are nested in it."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            for inner in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from nested_graphs(inner)
