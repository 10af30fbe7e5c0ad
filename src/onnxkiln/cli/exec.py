"""`onnxkiln exec`."""

from typing import Annotated

import typer
from typer import Argument, Option

from onnxkiln.base.errors import InputError
from onnxkiln.cli.arguments import LoadOptions, takes_load_options

# They are left out, so that the same options find the same entries in the cache.
_DEFAULTS = (None, (), "keep", "f32")

command = typer.Typer(add_completion=False)


@command.command(context_settings={"allow_interspersed_args": False})
@takes_load_options
def execute(
    program: Annotated[
        list[str],
        Argument(
            metavar="COMMAND [ARGS]...", help="A command or a Python script, and its own arguments."
        ),
    ],
    options: LoadOptions,
    is_module: Annotated[bool, Option("-m", help="COMMAND is a module, as in python -m.")] = False,
    wait: Annotated[
        bool,
        Option("--wait", help="Prepare each model before its first run, not in the background."),
    ] = False,
) -> None:
    """Run a program with its ONNX Runtime sessions on onnxkiln.

    Flags for onnxkiln come before the command. At the end, a table on standard error shows each
    model, what ran it, and its runs and their time.
    """
    from onnxkiln.launching.launch import launch

    if options["samples"]:
        raise InputError("--sample belongs to one model, and a program may load several")
    if options["cache_dir"] is not None:
        options["cache_dir"] = str(options["cache_dir"].absolute())
    given = {name: value for name, value in options.items() if value not in _DEFAULTS}
    launch(program, given, is_module=is_module, wait=wait)
