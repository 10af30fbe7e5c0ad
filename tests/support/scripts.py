"""Runs a piece of JavaScript on a web export, in Node or in a page, with arrays going both ways.

The piece is the body of an async function. It sees `kiln` (the module), `data`, and `failure`,
which gives the name and the message of the error that a promise ends in.
"""

import json
import tempfile
from pathlib import Path

import numpy as np

from tests.support.browsers import node

_FUNCTION = """async ([address, text]) => {
    const kiln = await import(address);
    const data = JSON.parse(text, (_, x) => x?.dims ? new kiln.Tensor(x.type, x.data, x.dims) : x);
    const failure = (promise) => promise.then(() => "no error", (e) => `${e.name}: ${e.message}`);
    const result = await (async () => { BODY })();
    const plain = (x) => ({ type: x.type, dims: x.dims, data: [...x.data] });
    return JSON.stringify(result ?? null, (_, x) =>
        x instanceof kiln.Tensor ? plain(x) : typeof x === "bigint" ? Number(x) : x);
}"""


def _tensor(array):
    kind = "string" if array.dtype.hasobject else array.dtype.name
    return {"type": kind, "dims": array.shape, "data": array.ravel().tolist()}


def _array(fields):
    if "dims" not in fields:
        return fields
    dtype = object if fields["type"] == "string" else fields["type"]
    return np.array(fields["data"], dtype).reshape(fields["dims"])


def call_text(address, body, **data):
    """An expression whose promise gives the result as JSON."""
    arguments = json.dumps([address, json.dumps(data, default=_tensor)])
    return f"({_FUNCTION.replace('BODY', body)})({arguments})"


def decoded(text):
    return json.loads(text, object_hook=_array)


def in_node(module, body, **data):
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "script.mjs")
        script.write_text(f"console.log(await {call_text(module.as_uri(), body, **data)})")
        return decoded(node(script, cwd=module.parent))


def in_page(page, address, body, **data):
    return decoded(page.evaluate(call_text(address, body, **data)))
