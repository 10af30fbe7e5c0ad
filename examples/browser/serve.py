"""Export MiniLM for the web, if that is not done yet, and serve this folder: serve.py [PORT]"""

import functools
import shutil
import sys
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from huggingface_hub import hf_hub_download

import onnxkiln

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
HERE = Path(__file__).parent


def make_model(folder: Path) -> None:
    """The export, with the tokenizer and the source model for onnxruntime-web beside it."""
    folder.mkdir(exist_ok=True)
    for name in ("tokenizer.json", "tokenizer_config.json", "onnx/model.onnx"):
        shutil.copyfile(hf_hub_download(REPOSITORY, name), folder / Path(name).name)
    onnxkiln.export(folder / "model.onnx", folder, "minilm", system="web")


class Handler(SimpleHTTPRequestHandler):
    def guess_type(self, path: str) -> str:
        return "text/javascript" if path.endswith((".js", ".mjs")) else super().guess_type(path)

    def end_headers(self) -> None:
        # These isolate the page from other origins, which browsers require for threads.
        self.send_header("Cross-Origin-Opener-Policy", "same-origin")
        self.send_header("Cross-Origin-Embedder-Policy", "require-corp")
        super().end_headers()


if __name__ == "__main__":
    if not (HERE / "node_modules").exists():
        sys.exit(f"Run `npm install` in {HERE} first.")
    if not (HERE / "model" / "minilm.mjs").exists():
        print("Downloading and exporting MiniLM. This is done once.")
        make_model(HERE / "model")
    port = int(sys.argv[1]) if len(sys.argv) > 1 else 8000
    with ThreadingHTTPServer(
        ("127.0.0.1", port), functools.partial(Handler, directory=HERE)
    ) as server:
        print(f"Open http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()
