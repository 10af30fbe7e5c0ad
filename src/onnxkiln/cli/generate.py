"""`onnxkiln generate`."""

import functools
import json
import math
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from onnxkiln.base.errors import InputError
from onnxkiln.cli.arguments import Inputs, Json, LoadOptions, takes_load_options
from onnxkiln.cli.chat import chat as run_chat
from onnxkiln.cli.chat import print_answer
from onnxkiln.cli.folders import Folder, open_folder
from onnxkiln.cli.printing import print_json


@takes_load_options
def command(
    model: Folder,
    options: LoadOptions,
    prompt: Annotated[
        str | None,
        Argument(
            metavar="PROMPT",
            help="The text to continue; - reads standard input. With none, a chat starts.",
        ),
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
    min_p: Annotated[
        float | None, Option(help="Sample among tokens with this share of the best probability.")
    ] = None,
    repetition_penalty: Annotated[
        float | None, Option(help="Above 1, tokens that were used become less likely.")
    ] = None,
    schema: Annotated[
        Path | None, Option(metavar="FILE", help="A JSON Schema that the text must follow.")
    ] = None,
    speculate: Annotated[
        bool, Option(help="Guess the next tokens, and verify them in one step.")
    ] = True,
    draft: Annotated[
        str | None, Option(metavar="MODEL", help="A smaller model that makes such guesses.")
    ] = None,
) -> None:
    """Generate text with a decoder, and print it as it comes. With no prompt, chat."""
    from onnxkiln.cli.input_files import read_inputs
    from onnxkiln.tasks.generation.generator import Generator, encoder_inputs
    from onnxkiln.tasks.generation.prompts import Prompt

    is_interactive = prompt is None and not inputs
    if is_interactive and as_json:
        raise InputError("--json needs a PROMPT, or the encoder's inputs with --input")
    text = sys.stdin.read().removeprefix("\ufeff") if prompt == "-" else prompt or ""
    given: Prompt = text
    if chat or system is not None:
        turns = (("system", system), ("user", text))
        given = [{"role": role, "content": said} for role, said in turns if said is not None]
    try:
        form = json.loads(schema.read_bytes()) if schema else None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{schema} is not valid JSON: {error}") from None
    opener = functools.partial(Generator, speculate=speculate, draft=draft)
    with open_folder(model, options, lambda folder: folder.models(), opener) as generator:
        generate = functools.partial(
            generator.generate,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
            stop=stop or None,
            inputs=read_inputs(inputs, encoder_inputs(generator)) if inputs else None,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            schema=form,
        )
        if is_interactive:
            generate([{"role": "user", "content": "Hello"}]).close()  # Is it a model for chats?
            limit = generator.context_limit
            longest = limit - min(max_new_tokens, limit // 4) if limit else math.inf
            run_chat(generate, system, longest)
        elif as_json:
            made = list(answer := generate(given))
            whole = {"text": "".join(t.text for t in made), "ids": [t.id for t in made]}
            print_json(whole | {"finish_reason": answer.finish_reason})
        else:
            print_answer(generate(given))
