"""The public surface is a promise, so every change to it must show in public_surface.txt.

After a deliberate change: python -m tests.test_public_surface > tests/public_surface.txt
"""

import dataclasses
import inspect
from pathlib import Path

import onnxkiln
from onnxkiln.base.report import Check, Report, Rewrite
from onnxkiln.base.specs import TensorSpec
from onnxkiln.cli.app import COMMANDS, load_command
from onnxkiln.exporting.export import Export
from onnxkiln.runtime.profile import Profile, Timing
from onnxkiln.runtime.stream import Stream
from onnxkiln.runtime.trace import TracedNode
from onnxkiln.tasks.embedding.encoder import TextEncoder
from onnxkiln.tasks.generation.answer import Answer, Usage
from onnxkiln.tasks.generation.text import Token
from onnxkiln.tasks.generation.tools import ToolCall
from onnxkiln.tasks.speech.transcript import Segment
from onnxkiln.tools.doctor import Diagnosis
from onnxkiln.tools.inspect import Inspection

RESULTS = (
    TensorSpec,
    Report,
    Check,
    Rewrite,
    Profile,
    Timing,
    TracedNode,
    Inspection,
    Diagnosis,
    Export,
    Segment,
    Token,
    ToolCall,
    Usage,
)
BACKEND = ("prepare", "run_model", "run_node", "supports_device")


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    plain = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(plain))


def python_surface(name, thing):
    if not inspect.isclass(thing):
        yield name + (signature(thing) if callable(thing) else "")
    elif issubclass(thing, Exception):
        yield f"{name}: {thing.__base__.__name__}"
    else:
        fields = dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ()
        if not fields and thing not in (onnxkiln.Session, Stream, Answer):  # Not made by users.
            yield name + signature(thing)
        members = {field.name: None for field in fields}
        inherited = vars(TextEncoder) if issubclass(thing, TextEncoder) else {}
        for member, value in sorted({**inherited, **vars(thing), **members}.items()):
            if not member.startswith("_"):
                yield from python_surface(f"{name}.{member}", value)


def command_surface(name, command):
    flags = (
        "/".join([*each.opts, *each.secondary_opts]) if each.opts[0].startswith("-") else "ARGUMENT"
        for each in command.params
    )
    yield " ".join([name, *flags])
    for inner, subcommand in getattr(command, "commands", {}).items():
        yield from command_surface(f"{name} {inner}", subcommand)


def surface():
    for name in onnxkiln.__all__:
        yield from python_surface(name, getattr(onnxkiln, name))
    for name in BACKEND:
        yield f"backend.{getattr(onnxkiln.backend, name).__name__}"
    for result in RESULTS:
        yield from python_surface(result.__name__, result)
    yield from python_surface("Stream", Stream)
    yield from python_surface("Answer", Answer)
    for name in COMMANDS:
        yield from command_surface(f"onnxkiln {name}", load_command(name))


def test_names_signatures_commands_and_flags_are_as_recorded():
    recorded = Path(__file__).with_name("public_surface.txt").read_text().splitlines()
    assert list(surface()) == recorded


if __name__ == "__main__":
    print(*surface(), sep="\n")
