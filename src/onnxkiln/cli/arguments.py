"""The arguments and options that several commands share."""

import functools
import inspect
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from onnxkiln.base.errors import InputError

Model = Annotated[
    str,
    Argument(metavar="MODEL", help="An .onnx or .kiln file, or hf://owner/repo/path/model.onnx."),
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Shapes = Annotated[
    list[str] | None,
    Option("--shape", metavar="NAME=1,3,224,224", help="The shape of an input. Repeatable."),
]
Threads = Annotated[int | None, Option(min=1, help="The most threads that one run may use.")]
Inputs = Annotated[
    list[str] | None,
    Option(
        "--input",
        "--inputs",
        "-i",
        metavar="[NAME=]FILE",
        help="Inputs from a .npy, .npz, .pb or JSON file. Repeatable.",
    ),
]
Samples = Annotated[
    list[Path] | None,
    Option(
        "--sample",
        "--samples",
        metavar="FILE",
        help="One set of inputs for the check, as .npz or JSON. Repeatable.",
    ),
]
Tolerance = Annotated[
    float | None,
    Option(min=0, help="The error allowed, as a share of each column's largest value."),
]
Skip = Annotated[list[str] | None, Option(metavar="PASS", help="A pass to leave out. Repeatable.")]
Precision = Annotated[
    Literal["f32", "auto", "int16", "bf16", "int8", "f16", "fp32", "fp16"],
    Option(help="The precision to compute in. With auto, the fastest that holds the tolerance."),
]
Cpu = Annotated[
    str | None, Option(help="The CPU to prepare for, such as x86-64-v3. Also ONNXKILN_CPU.")
]
Padding = Annotated[
    Literal["keep", "skip"],
    Option(help="With skip, positions that the mask hides are not computed, and come out as 0."),
]
CacheDir = Annotated[Path | None, Option(help="The cache. Also ONNXKILN_CACHE.")]

LoadOptions = dict[str, Any]


def parse_shapes(texts: Sequence[str] | None) -> dict[str, tuple[int | None, ...]]:
    """Read `NAME=1,3,224,224` or `NAME=1x3x224x224`. A size of `?`, `_` or -1 stays free."""
    shapes = {}
    for text in texts or ():
        name, _, sizes = text.rpartition("=")
        sizes = sizes.strip("()[] ").removesuffix(",")
        words = re.split(r"\s*[,x×]\s*", sizes) if sizes else []
        free = {"?", "_", "-1", "None"}
        if not name or not all(word.isdecimal() or word in free for word in words):
            raise InputError(f'--shape takes NAME=1,3,224,224, not "{text}"')
        shapes[name] = tuple(None if word in free else int(word) for word in words)
    return shapes


def parse_provider(text: str) -> tuple[str, dict[str, str]]:
    """Read `NAME` or `NAME:key=value,key=value`."""
    name, _, settings = text.partition(":")
    options: dict[str, str] = {}
    for setting in filter(None, settings.split(",")):
        key, equals, value = setting.partition("=")
        if equals:
            options[key] = value
        elif options:  # The value itself holds a comma, as in device_type=AUTO:GPU,CPU.
            options[next(reversed(options))] += f",{setting}"
        else:
            raise InputError(f'--provider takes NAME or NAME:key=value,..., not "{text}"')
    return name, options


def takes_load_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the flags of `load` in place of its parameter `options: LoadOptions`."""
    shared = inspect.signature(_load_options).parameters
    own = inspect.signature(command).parameters
    parameters = [
        parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for parameter in (*own.values(), *shared.values())
        if parameter.name != "options"
    ]

    @functools.wraps(command)
    def with_options(**values: Any) -> None:
        options = _load_options(**{name: values.pop(name) for name in shared})
        command(options=options, **values)

    with_options.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_options.__annotations__ = {each.name: each.annotation for each in parameters}
    return with_options


def _load_options(
    target: Annotated[
        Literal["auto", "native", "ort", "webgpu"], Option(help="What runs the model.")
    ] = "auto",
    threads: Threads = None,
    precision: Precision = "f32",
    provider: Annotated[
        list[str] | None,
        Option(metavar="NAME[:KEY=VALUE,...]", help="An ONNX Runtime provider. Repeatable."),
    ] = None,
    require_device: Annotated[
        bool | None,
        Option("--require-device/--prefer-device", help="Whether to fail or use the CPU instead."),
    ] = None,
    samples: Samples = None,
    tolerance: Tolerance = None,
    skip: Skip = None,
    cpu: Cpu = None,
    padding: Padding = "keep",
    cache_dir: CacheDir = None,
) -> LoadOptions:
    from onnxkiln.cli.input_files import read_inputs

    return {
        "target": target,
        "threads": threads,
        "precision": precision,
        "providers": [parse_provider(text) for text in provider] if provider else None,
        "require_device": require_device,
        "samples": [read_inputs([str(path)]) for path in samples] if samples else None,
        "tolerance": tolerance,
        "skip": tuple(skip or ()),
        "cpu": cpu,
        "padding": padding,
        "cache_dir": cache_dir,
    }
