"""Loads the model of a command, and finds inputs for it."""

import sys
from collections.abc import Sequence

from onnxkiln.base.errors import InputError
from onnxkiln.base.options import Shapes
from onnxkiln.base.signature import unknown_name
from onnxkiln.base.specs import Array
from onnxkiln.base.writing import record_input
from onnxkiln.cli.arguments import LoadOptions
from onnxkiln.cli.input_files import read_inputs
from onnxkiln.cli.printing import progress_bar
from onnxkiln.runtime.loading import load
from onnxkiln.runtime.session import Session, executor_of, model_paths


def load_showing_progress(model: str, options: LoadOptions) -> Session:
    with progress_bar("Preparing") as progress:
        session = load(model, progress=progress, **options)
    for path in model_paths(session):
        record_input(path)
    return session


def gather_inputs(
    session: Session, files: Sequence[str] | None, shapes: Shapes
) -> dict[str, Array]:
    """Read the files, and generate the rest if there are no files or a shape was given.

    An input that was left out by mistake must be an error: a made-up one gives a wrong answer.
    """
    given = read_inputs(files or (), session.inputs)
    if files and not shapes:
        return given
    known = [spec.name for spec in session.inputs]
    for name in (*given, *shapes):
        if name not in known:
            raise InputError(unknown_name("input", name, known))
        if name in given and name in shapes:
            raise InputError(f'input "{name}" has both a file and a --shape')

    from onnxkiln.check.inputs.search import generate_inputs
    from onnxkiln.graph.io.read import read_model

    with executor_of(session).handle as model, model.source() as path:
        pins = {**model.options.shapes, **shapes}
        inputs = generate_inputs(read_model(path), shapes=pins, given=given, count=1)[0]
    if given:
        print(f"Generated {', '.join(n for n in inputs if n not in given)}", file=sys.stderr)
    return inputs
