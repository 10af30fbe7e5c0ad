"""The `onnxkiln` command: picks the subcommand, and turns errors into messages and exit statuses.

Only the chosen subcommand is imported. It lives in `cli/<name>.py` as `command`, which is a
function with Typer annotations or, if it has subcommands of its own, a `typer.Typer`.
"""

from __future__ import annotations

import codecs
import importlib
import io
import os
import sys
import warnings

from onnxkiln import __version__
from onnxkiln.base.errors import InputError, KilnError

TYPE_CHECKING = False  # `exec` runs this before every program, so it imports as little as it can.
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any, NoReturn

DONE, FAILED, WRONG_USAGE, INTERRUPTED = 0, 1, 2, 130

COMMANDS = {
    "exec": "Run a program, with its ONNX Runtime sessions on onnxkiln.",
    "run": "Run a model on your inputs, on a table, or on generated inputs.",
    "generate": "Generate text with a language model, or chat.",
    "embed": "Turn each line or row of a file into a vector.",
    "transcribe": "Turn a recording into text or subtitles, with Whisper.",
    "prepare": "Prepare a model ahead of time, into the cache or a .kiln file.",
    "export": "Write a C library or a module for the web, which needs no Python.",
    "bench": "Measure a model beside ONNX Runtime and OpenVINO.",
    "profile": "Show where a run spends its time.",
    "inspect": "Show what a model holds, and what each target makes of it.",
    "optimize": "Write a cleaned-up ONNX file.",
    "audit": "List what keeps a model from running well on WebGPU.",
    "verify": "Check that two models give the same answers.",
    "serve": "Serve models over HTTP, with OpenAI's API and KServe v2.",
    "map": "Run a model over the rows of a Parquet file.",
    "cache": "List, verify, prune or clear the cache.",
    "doctor": "Show what this machine can run.",
}


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run the command line, and exit with its status."""
    sys.exit(status_of(sys.argv[1:] if arguments is None else arguments))


def status_of(arguments: Sequence[str]) -> int:
    """Run the command line, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        codecs.register_error("onnxkiln", _spell_plainly)
        sys.stdout.reconfigure(errors="onnxkiln")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            status = _dispatch(arguments)
        sys.stdout.flush()
    except KilnError as error:
        return _complain(str(error), WRONG_USAGE if isinstance(error, InputError) else FAILED)
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
    except OSError as error:
        return _complain(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except ModuleNotFoundError as error:
        return _complain(f"this command needs the module {error.name}, which is not installed")
    except MemoryError as error:
        return _complain(f"out of memory. {error}".strip())
    except KeyboardInterrupt:
        return INTERRUPTED
    return status


def _dispatch(arguments: Sequence[str]) -> int:
    match list(arguments):
        case []:
            print(_overview(), file=sys.stderr)
            return WRONG_USAGE
        case ["--help" | "-h", *_] | ["help"]:
            print(_overview())
            return DONE
        case ["--version"]:
            print(f"onnxkiln {__version__}")
            return DONE
        case ["help", name]:
            return _dispatch([name, "--help"])
        case ["exec", *program] if program and not program[0].startswith("-"):
            _launch(program, is_module=False)
        case ["exec", "-m", module, *rest] if not module.startswith("-"):
            _launch([module, *rest], is_module=True)
        case [name, *rest] if name in COMMANDS:
            return _run_command(name, rest)
    import difflib

    close = difflib.get_close_matches(arguments[0], COMMANDS, n=1)
    hint = f'Did you mean "{close[0]}"?' if close else "Try `onnxkiln --help`."
    return _complain(f'there is no command "{arguments[0]}". {hint}', WRONG_USAGE)


def load_command(name: str) -> Any:
    """Import a subcommand, and give its parser."""
    import typer

    command = importlib.import_module(f"onnxkiln.cli.{name}").command
    if isinstance(command, typer.Typer):
        app = command
    else:
        app = typer.Typer(add_completion=False)
        app.command()(command)
    app.rich_markup_mode = None
    return typer.main.get_command(app)


def _launch(program: Sequence[str], *, is_module: bool) -> NoReturn:
    """`exec` without flags needs no parser, and importing Typer would slow a short program."""
    from onnxkiln.launching.launch import launch

    launch(program, {}, is_module=is_module, wait=False)


def _run_command(name: str, arguments: list[str]) -> int:
    from onnxkiln.base.writing import recording_inputs

    try:
        with recording_inputs():
            load_command(name).main(
                arguments, prog_name=f"onnxkiln {name}", help_option_names=["-h", "--help"]
            )
    except SystemExit as stop:
        return int(stop.code or DONE)
    return DONE


def _overview() -> str:
    commands = "\n".join(f"  {name:<12}{summary}" for name, summary in COMMANDS.items())
    return (
        "Usage: onnxkiln COMMAND [ARGUMENTS]...\n\n"
        "  Prepare an ONNX model once for the place where it will run.\n\n"
        f"Commands:\n{commands}\n\n"
        "Options:\n"
        "  -h, --help  Show this message. `onnxkiln COMMAND --help` describes a command.\n"
        "  --version   Show the version."
    )


def _spell_plainly(error: UnicodeError) -> tuple[bytes, int]:
    """Replace what the locale cannot encode. An undecodable file name is printed as its bytes."""
    assert isinstance(error, UnicodeEncodeError)
    character = error.object[error.start]
    policy = "surrogateescape" if "\udc80" <= character <= "\udcff" else "backslashreplace"
    return {"×": "x", "–": "-"}.get(character, character).encode("ascii", policy), error.start + 1


def _complain(message: str, status: int = FAILED) -> int:
    print(f"error: {message}", file=sys.stderr)
    return status


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"warning: {message}", file=sys.stderr)
