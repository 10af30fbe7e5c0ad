"""`onnxkiln serve`."""

import math
import sys
from typing import Annotated

from typer import Argument, Option

from onnxkiln.base.errors import InputError
from onnxkiln.base.extras import require
from onnxkiln.base.options import parse_size
from onnxkiln.cli.arguments import LoadOptions, Shapes, parse_shapes, takes_load_options
from onnxkiln.cli.folders import Pooling

MaxBatch = Annotated[int, Option(min=1, help="The most requests in a batch.")]
IndependentRows = Annotated[
    bool | None,
    Option(
        "--independent-rows/--dependent-rows",
        help="Whether rows may be stacked. By default the graph decides.",
    ),
]


@takes_load_options
def command(
    source: Annotated[
        str,
        Argument(metavar="MODEL", help="A model's folder, file or address, or a folder of models."),
    ],
    options: LoadOptions,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="The port. 0 takes a free one.")] = 8000,
    name: Annotated[str | None, Option(help="The name of a model that is given directly.")] = None,
    pooling: Pooling = None,
    workers: Annotated[int, Option(min=1, help="Processes. They share the weights.")] = 1,
    preload: Annotated[bool, Option("--preload", help="Load every model at the start.")] = False,
    idle_timeout: Annotated[
        float, Option(min=0, metavar="SECONDS", help="When to unload an unused model. 0 is never.")
    ] = 600,
    max_batch: MaxBatch = 32,
    max_wait: Annotated[
        float, Option(min=0, metavar="SECONDS", help="How long a request may wait for others.")
    ] = 0,
    max_queue: Annotated[int, Option(min=1, help="The most requests waiting for a model.")] = 1024,
    independent_rows: IndependentRows = None,
    max_body: Annotated[
        str, Option(metavar="SIZE", help="The largest body, before and after decompressing.")
    ] = "64MiB",
    max_memory: Annotated[
        str, Option(metavar="SIZE", help="The most memory that one request's run may need.")
    ] = "1GiB",
    max_answers: Annotated[
        str, Option(metavar="SIZE", help="The most memory for answers that are being sent.")
    ] = "256MiB",
    max_audio: Annotated[
        float, Option(min=1, metavar="SECONDS", help="The longest recording to transcribe.")
    ] = 7200,
    request_timeout: Annotated[
        float,
        Option(
            min=0, metavar="SECONDS", help="How long a request may queue and run. 0 is for ever."
        ),
    ] = 600,
    client_timeout: Annotated[
        float,
        Option(min=0.1, metavar="SECONDS", help="When to drop a client that has stalled."),
    ] = 30,
    shutdown_timeout: Annotated[
        float, Option(min=0, metavar="SECONDS", help="How long requests may go on after SIGTERM.")
    ] = 15,
    token: Annotated[
        str | None,
        Option(
            envvar="ONNXKILN_TOKEN", help="A bearer token for all but health. Also ONNXKILN_TOKEN."
        ),
    ] = None,
    shape: Shapes = None,
) -> None:
    """Serve models over HTTP, with OpenAI's API and the Open Inference Protocol (KServe v2)."""
    require("serve")
    from onnxkiln.serving.http.server import serve
    from onnxkiln.serving.http.settings import ServerSettings
    from onnxkiln.tasks.folder import hub_address

    if token is not None and not token.strip():
        raise InputError("the token is empty. Give one, or leave --token out to serve everyone")
    if not math.isfinite(request_timeout + client_timeout + shutdown_timeout):
        raise InputError(
            "--request-timeout, --client-timeout and --shutdown-timeout must be finite"
        )
    settings = ServerSettings(
        source=hub_address(source) or source,
        name=name,
        pooling=pooling,
        host=host,
        port=port,
        workers=workers,
        preload=preload,
        idle_timeout=idle_timeout,
        max_batch=max_batch,
        max_wait=max_wait,
        max_queue=max_queue,
        independent_rows=independent_rows,
        max_body=parse_size(max_body, "--max-body"),
        max_memory=parse_size(max_memory, "--max-memory"),
        max_answers=parse_size(max_answers, "--max-answers"),
        max_audio=max_audio,
        request_timeout=request_timeout,
        client_timeout=client_timeout,
        shutdown_timeout=shutdown_timeout,
        load_options={**options, "shapes": parse_shapes(shape) or None},
        token=token and token.strip(),
    )
    serve(settings, lambda url: print(f"Serving {source} at {url}", file=sys.stderr, flush=True))
