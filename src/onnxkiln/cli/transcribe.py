"""`onnxkiln transcribe`."""

import contextlib
import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from onnxkiln.base.errors import InputError
from onnxkiln.base.writing import record_input
from onnxkiln.cli.arguments import Json, LoadOptions, takes_load_options
from onnxkiln.cli.folders import Folder, open_folder
from onnxkiln.cli.output_files import output_file
from onnxkiln.cli.printing import progress_bar

_FORMATS = {".txt": "text", ".srt": "srt", ".vtt": "vtt", ".json": "json"}


@takes_load_options
def command(
    model: Folder,
    audio: Annotated[
        Path, Argument(metavar="AUDIO", help="An audio or video file. - is standard input.")
    ],
    options: LoadOptions,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="A .txt, .srt, .vtt or .json.")
    ] = None,
    form: Annotated[
        Literal["text", "srt", "vtt", "json"] | None,
        Option("--format", help="By default, what the output's name says, or text."),
    ] = None,
    language: Annotated[
        str | None, Option(help="The spoken language, such as de. By default it is detected.")
    ] = None,
    task: Annotated[
        Literal["transcribe", "translate"] | None, Option(help="translate gives English.")
    ] = None,
    prompt: Annotated[
        str | None, Option(help="Text that came before, with names as they should be spelled.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Turn a recording into text or subtitles, with Whisper."""
    from onnxkiln.tasks.speech.transcriber import Transcriber
    from onnxkiln.tasks.speech.transcript import WRITERS

    by_name = _FORMATS.get(output.suffix.lower()) if output else "text"
    if (chosen := form or ("json" if as_json else by_name)) is None:
        raise InputError(f"cannot tell the format of {output}. Name a .txt, .srt, .vtt or .json")
    is_piped = str(audio) == "-"
    if not (is_piped or audio.exists()):
        raise InputError(f"{audio} does not exist")
    record_input(Path("/dev/stdin") if is_piped else audio)
    with (
        open_folder(model, options, lambda folder: folder.models(), Transcriber) as transcriber,
        output_file(output) as file,
        contextlib.ExitStack() as stack,
    ):
        # Text that appears on the terminal is its own progress, and a bar would get in its way.
        is_quiet = not output and chosen != "json" and sys.stdout.isatty()
        progress = None if is_quiet else stack.enter_context(progress_bar("Transcribing"))
        source = sys.stdin.buffer if is_piped else audio
        transcript = transcriber.transcribe(source, language, task, prompt, progress=progress)
        for piece in WRITERS[chosen](transcript):
            file.write(piece.encode())
            file.flush()
