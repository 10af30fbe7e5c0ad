"""`onnxkiln map`: checks what it can at once, has Ray Data run the parts, and publishes them."""

import json
import logging
import math
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxkiln.base.errors import InputError, KilnError
from onnxkiln.base.writing import check_outputs, limit_access, replace_all
from onnxkiln.runtime.lookup.origin import paths_of
from onnxkiln.serving.ray import parts
from onnxkiln.serving.ray.actor import ModelActor
from onnxkiln.serving.ray.cluster import joined_ray, local_ray
from onnxkiln.store.cache import Cache

_PARTS_PER_WORKER = 32  # Enough for smooth progress, and for little loss when a worker dies.
_MOST_PART_ROWS = 1 << 16
_MOST_BLOCKS = 4096
_WORKERS_PER_NODE = 8  # Each costs a few hundred MiB, so a larger node gives each more threads.
_OBJECT_STORE_BYTES = 128 << 20  # It only ever holds the list of parts.


@dataclass(frozen=True)
class BadRow:
    file: str
    row: int
    cause: str


@dataclass(frozen=True)
class Summary:
    output: str
    rows: int
    bad_rows: int
    examples: tuple[BadRow, ...]
    seconds: float


def map_parquet(
    source: Path,
    output: Path,
    actor: Mapping[str, Any],
    *,
    address: str | None,
    workers: int | None,
    batch_rows: int,
    overwrite: bool,
    progress: Callable[[int, int], None],
) -> Summary:
    """`actor` holds the arguments of ModelActor. `progress` is given rows done and rows in all."""
    start = time.perf_counter()
    source, output = source.absolute(), output.resolve()
    _check_output(output, source.resolve(), overwrite=overwrite)
    files = parts.find_files(source)
    sources = [*files, *paths_of(actor["model"], Cache(actor.get("cache_dir")))]
    earlier = [output, *output.glob("*")]
    check_outputs(earlier, sources)
    row_counts, names = _inspect_files(files, actor)
    total = sum(row_counts.values())

    ray = joined_ray(address) if address else local_ray(object_store_memory=_OBJECT_STORE_BYTES)
    with _draft_of(output) as draft:
        limit_access(draft, output, [*sources, *earlier])
        with ray:
            workers, threads = _share_cores(workers, actor.get("threads"))
            batches = math.ceil(total / (workers * _PARTS_PER_WORKER * batch_rows))
            divided = parts.divide(row_counts, min(max(batches, 1) * batch_rows, _MOST_PART_ROWS))
            arguments = (str(draft), names, batch_rows, {**actor, "threads": threads})
            reports, done = {}, 0
            progress(0, total)
            for report in _run(divided, arguments, min(workers, len(divided)), threads):
                if "fault" in report:
                    raise KilnError(report["fault"])
                done += 0 if report["name"] in reports else report["rows"]
                reports[report["name"]] = report
                progress(done, total)
        _check_output(output, source.resolve(), overwrite=overwrite)
        for path in draft.iterdir():
            limit_access(path, output, [*sources, *earlier])
        _publish(draft, output, [part.name for part in divided])

    examples = [BadRow(*each) for name in sorted(reports) for each in reports[name]["examples"]]
    bad = sum(report["bad"] for report in reports.values())
    seconds = time.perf_counter() - start
    return Summary(str(output), total, bad, tuple(examples[: parts.EXAMPLES]), seconds)


def _inspect_files(
    files: Sequence[Path], arguments: Mapping[str, Any]
) -> tuple[dict[Path, int], list[str]]:
    """The rows of each file, and the columns to read. Mistakes show here, before Ray starts."""
    schemas, row_counts = {}, {}
    for path in files:
        with parts.open_parquet(path) as file:
            schemas[path], row_counts[path] = file.schema_arrow, file.metadata.num_rows
    with closing(ModelActor(**arguments)) as actor:
        first = actor(schemas[files[0]].empty_table()).schema
        for path in files[1:]:
            try:
                result = actor(schemas[path].empty_table()).schema
            except InputError as error:
                raise InputError(f"{path}: {error}") from None
            if set(result) != set(first):
                raise InputError(
                    f"{path} and {files[0]} differ in the columns that would pass through. "
                    "Name the ones they share with --keep"
                )
        return row_counts, actor.needed_columns(schemas[files[0]])


def _share_cores(workers: int | None, threads: int | None) -> tuple[int, int]:
    import ray

    known = ray.nodes()  # type: ignore[no-untyped-call]
    nodes = [int(node["Resources"].get("CPU", 0)) for node in known if node["Alive"]]
    largest = max(*nodes, 1)
    if threads is None:
        share = sum(nodes) // workers if workers else math.ceil(largest / _WORKERS_PER_NODE)
        threads = min(max(share, 1), largest)
    threads = min(threads, largest)
    room = max(1, sum(cores // threads for cores in nodes))
    # More than fit may still come, if the cluster grows. A local Ray does not.
    return min(workers or room, room) if len(nodes) == 1 else workers or room, threads


def _run(
    divided: Sequence[parts.Part], arguments: tuple[object, ...], workers: int, threads: int
) -> Iterator[dict[str, Any]]:
    import ray.data
    from ray.exceptions import RayError

    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    context.target_max_block_size = None
    context.max_consecutive_actor_init_deaths = 3
    context.execution_no_progress_timeout_s = -1  # A slow model may take hours over one part.

    items = [{"part": part.to_json()} for part in divided]
    blocks = ray.data.from_items(items, override_num_blocks=min(len(items), _MOST_BLOCKS))
    reports = blocks.map_batches(
        parts.PartWriter,
        batch_size=None,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(size=workers, max_tasks_in_flight_per_actor=2),
        fn_constructor_args=arguments,
        num_cpus=threads,
    )
    try:
        for batch in reports.iter_batches(batch_size=None):
            yield from map(json.loads, batch["report"])
    except RayError as error:
        raise KilnError(f"Ray could not finish the job: {error}") from None


def _check_output(output: Path, source: Path, *, overwrite: bool) -> None:
    if source.is_relative_to(output) or output.is_relative_to(source):
        raise InputError(f"the output {output} overlaps the input {source}. Name another place")
    if not output.exists() or (output.is_dir() and not any(output.iterdir())):
        return
    if not overwrite:
        raise InputError(f"{output} exists already. Pass --overwrite to replace it")
    if not output.is_dir() and output.suffix != ".parquet":
        raise InputError(f"{output} is no result of this command. Remove it yourself")
    for path in output.iterdir() if output.is_dir() else ():
        if not re.fullmatch(r"part-\d+\.parquet", path.name):
            raise InputError(f"{output} holds {path.name}, which is no result. Remove it yourself")


@contextmanager
def _draft_of(output: Path) -> Iterator[Path]:
    draft = output.with_name(f".{output.name}.{uuid.uuid4().hex[:8]}.partial")
    draft.mkdir(parents=True)
    try:
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _publish(draft: Path, output: Path, names: Sequence[str]) -> None:
    written = {path.name for path in draft.iterdir()}
    if missing := set(names) - written:
        raise KilnError(f"{min(missing)} is not in {draft}. Every node must share that folder")
    for leftover in written - set(names):  # Of a worker that died.
        (draft / leftover).unlink()
    replace_all({draft: output})
