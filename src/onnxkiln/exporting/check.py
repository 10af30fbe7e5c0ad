"""Loads an exported library or WebAssembly module, and compares its answers with the source's.

That happens in a child process: a library cannot be unloaded safely, and a faulty one could crash.
"""

import dataclasses
import itertools
import os
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from onnxkiln.base.child.parent import Child, Died
from onnxkiln.base.child.protocol import serve
from onnxkiln.base.cpu import Cpu, host_cpu
from onnxkiln.base.errors import CheckError
from onnxkiln.base.formats import Precision
from onnxkiln.base.padding import Padding, zero_hidden
from onnxkiln.base.report import Check, Report
from onnxkiln.base.runner import Watch
from onnxkiln.base.system import become_expendable
from onnxkiln.exporting.binding import ExportedModel
from onnxkiln.exporting.web.files import module_name
from onnxkiln.exporting.writing import ExportSpec, Paths, write_export

_CANNOT_RUN = "this machine cannot run"  # How preparing starts its note on a build for another CPU.


def check_export(
    source: Path,
    recipe: ExportSpec,
    folder: Path,
    reports: Sequence[Report],
    zeroed: Padding | None,
    watch: Watch,
) -> Check:
    """Check each build that this machine runs. Raises CheckError if one disagrees.

    `reports` are those of the builds. For any other build, the check in its report stands.
    With `zeroed`, the export gives 0 at the padding.
    """
    runnable = [cpu for cpu in recipe.cpus if cpu.is_wasm or cpu.runs_on(host_cpu())]
    others = [r.check for cpu, r in zip(recipe.cpus, reports, strict=True) if cpu not in runnable]
    if recipe.options.formats is not None and recipe.options.tolerance is not None:
        # That tolerance was for samples. The report has the one that generated inputs were held to.
        options = dataclasses.replace(recipe.options, tolerance=reports[0].check.tolerance)
        recipe = dataclasses.replace(recipe, options=options)
    job = source, dataclasses.replace(recipe, cpus=runnable), folder, reports[0].precision, zeroed
    checks = _in_child(job, watch) if runnable else []
    for cpu, check in zip(runnable, checks, strict=True):
        if check.status == "failed":
            raise CheckError(f"the export failed its check on {cpu.name}: {check.reason}")
    worst = max([*checks, *others], key=lambda check: (check.status != "passed", check.error or 0))
    own = [note for check in (worst, *others) for note in (check.reason or "").split("; ")]
    notes = [_builds_compared(recipe.cpus, runnable, others)]
    notes += [note for note in own if not note.startswith(_CANNOT_RUN)]
    return dataclasses.replace(worst, reason="; ".join(filter(None, dict.fromkeys(notes))))


def _builds_compared(cpus: Sequence[Cpu], runnable: Sequence[Cpu], others: Sequence[Check]) -> str:
    ran = " and ".join(cpu.name for cpu in runnable)
    rest = " or ".join(cpu.full_name for cpu in cpus if cpu not in runnable)
    parts = [f"compared {ran} with the source" if ran else "the library itself was not loaded"]
    parts += [f"this machine cannot run {rest}"] if rest else []
    if any(check.status == "passed" for check in others):
        parts[-1] += ", so the same model built for this machine was compared instead"
    return "; ".join(parts)


def _in_child(job: Sequence[object], watch: Watch) -> list[Check]:
    with (
        tempfile.TemporaryDirectory(prefix="onnxkiln-") as scratch,
        Child(__name__, log_in=scratch, utf8=True) as child,
    ):
        try:
            return list(child.call(*job, Path(scratch), watch=watch))
        except Died as end:
            raise CheckError(f"the process that checked the export {end}") from None


def _compare(
    source: Path,
    recipe: ExportSpec,
    folder: Path,
    precision: Precision,
    zeroed: Padding | None,
    spare: Path,
) -> list[Check]:
    import onnx_ir as ir

    from onnxkiln.check.baseline import Baseline
    from onnxkiln.check.explain import Edit, Run
    from onnxkiln.graph.io.read import read_model
    from onnxkiln.graph.io.write import write_model

    options, stack, numbers = recipe.options, ExitStack(), itertools.count()
    baseline = Baseline(
        read_model(source), samples=options.samples, shapes=options.shapes, precision=precision
    )

    if zeroed:
        for answer in baseline.answers:
            zero_hidden(answer.outputs, answer.inputs[zeroed.mask], zeroed)

    def opened(paths: Paths) -> Run:
        if cpu.is_wasm:
            from onnxkiln.exporting.web.binding import WebModel

            module = paths.library.with_name(module_name(paths.library.stem, cpu))
            return stack.enter_context(WebModel(module.read_bytes(), paths.weights)).run_as_source
        return stack.enter_context(ExportedModel(paths.library, paths.weights)).run_as_source

    def export_aside(model: ir.Model) -> Paths:
        aside = Path(tempfile.mkdtemp(dir=spare))
        write_model(model, path := aside / "model.onnx")
        other = dataclasses.replace(recipe, name=f"aside{next(numbers)}", may_prepare=True)
        write_export(path, path, other, aside, lambda _: None)
        return other.paths(aside)

    def rebuild(edit: Edit) -> Run:
        return opened(export_aside(edit(baseline.derandomized() or read_model(source))))

    paths, checks, cpu = recipe.paths(folder), [], recipe.cpus[0]
    if (derandomized := baseline.derandomized()) is not None:
        run = opened(paths)  # Its answers are random, so it only has to give some.
        for sample in baseline.samples:
            run(sample)
        paths = export_aside(derandomized)
    for cpu in recipe.cpus:
        os.environ["ONNXKILN_CPU"] = cpu.name
        with stack:
            check = baseline.judge(
                opened(paths), precision=precision, tolerance=options.tolerance, rebuild=rebuild
            )
        checks.append(check)
    return checks


if __name__ == "__main__":
    become_expendable()
    serve(_compare)
