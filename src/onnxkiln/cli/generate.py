"""`onnxkiln generate`."""

import sys
from typing import Annotated

from typer import Argument, Option

from onnxkiln.base.errors import InputError
from onnxkiln.cli.arguments import Inputs, Json, LoadOptions, takes_load_options
from onnxkiln.cli.printing import print_json, progress_bar


@takes_load_options
def command(
    model: Annotated[
        str,
        Argument(
            metavar="MODEL",
            help="An export folder, hf://owner/repo[/folder], or an .onnx or .kiln file in one.",
        ),
    ],
    options: LoadOptions,
    prompt: Annotated[
        str | None, Argument(metavar="PROMPT", help="The text to continue; - reads standard input.")
    ] = None,
    chat: Annotated[
        bool, Option("--chat", help="Send the prompt as a user's message, by the chat template.")
    ] = False,
    system: Annotated[str | None, Option(help="A system message. It implies --chat.")] = None,
    max_new_tokens: Annotated[int, Option(min=0, help="The most tokens to generate.")] = 256,
    temperature: Annotated[float, Option(min=0, help="0 takes the likeliest token.")] = 0.0,
    top_k: Annotated[int | None, Option(min=1, help="Sample among this many tokens.")] = None,
    top_p: Annotated[float | None, Option(help="Sample within this much probability.")] = None,
    seed: Annotated[int | None, Option(min=0, help="The same seed gives the same text.")] = None,
    stop: Annotated[
        list[str] | None, Option(metavar="TEXT", help="Also end at this text. Repeatable.")
    ] = None,
    inputs: Inputs = None,
    as_json: Json = False,
) -> None:
    """Generate text with a decoder, and print it as it comes."""
    from onnxkiln.cli.input_files import read_inputs
    from onnxkiln.tasks.generation.generator import Generator, Prompt, encoder_inputs

    if prompt is None and not inputs:
        raise InputError("give a PROMPT, or the encoder's inputs with --input")
    text = sys.stdin.read().removeprefix("\ufeff") if prompt == "-" else prompt or ""
    given: Prompt = text
    if chat or system is not None:
        turns = (("system", system), ("user", text))
        given = [{"role": role, "content": said} for role, said in turns if said is not None]
    with progress_bar("Preparing") as progress:
        generator = Generator(model, progress=progress, **options)
    with generator:
        arrays = read_inputs(inputs, encoder_inputs(generator)) if inputs else None
        tokens = generator.generate(
            given, max_new_tokens, temperature, top_k, top_p, seed, stop or None, arrays
        )
        if as_json:
            made = list(tokens)
            print_json({"text": "".join(t.text for t in made), "ids": [t.id for t in made]})
            return
        for token in tokens:
            print(token.text, end="", flush=True)
        print()
