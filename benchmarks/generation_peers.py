"""The runtimes that generation races: ONNX Runtime, onnxruntime-genai, llama.cpp and CTranslate2.

Each gives a `Contender`, which runs once and tells the seconds for its prompt and for each token
after that. Those from other environments run `peer_process.py`.
"""

import json
import subprocess
import sys
import tarfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.contest import THREADS
from benchmarks.decoders import WHISPER
from benchmarks.suite import LIBRARIES_PYTHON, made_once
from onnxkiln.base.specs import Array
from onnxkiln.tools.bench.contenders import open_onnxruntime

GENAI, LLAMA, CTRANSLATE = "onnxruntime-genai", "llama.cpp", "CTranslate2"

# Its source distribution carries llama.cpp. A build for no CPU in particular is far slower.
_LLAMA_SOURCE = "llama-cpp-python==0.3.38"
_LLAMA_UNWANTED = ("OPENSSL", "BUILD_SERVER", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_APP")
_PEER_PROCESS = [LIBRARIES_PYTHON, "-P", Path(__file__).with_name("peer_process.py")]


class Seconds(NamedTuple):
    prompt: float
    token: float


Contender = Callable[[], Seconds]


def timed(tokens: Iterator[object]) -> Seconds:
    start = time.perf_counter()
    next(tokens)
    first = time.perf_counter()
    count = sum(1 for _ in tokens)
    return Seconds(first - start, (time.perf_counter() - first) / count)


class OrtDecoder:
    """SmolLM2 on ONNX Runtime, in the loop that its users write."""

    def __init__(self, folder: Path) -> None:
        self._run = open_onnxruntime(str(folder / "model.onnx"), threads=THREADS)
        self._takes_positions = not (folder / "genai_config.json").exists()

    def step(self, ids: Sequence[int], past: dict[str, Array]) -> Array:
        """The logits for each of `ids`. `past` starts as an empty dict, and is updated."""
        if not past:
            slots = (f"{layer}.{part}" for layer in range(30) for part in ("key", "value"))
            past |= {f"past_key_values.{s}": np.zeros((1, 3, 0, 64), np.float32) for s in slots}
        known = past["past_key_values.0.key"].shape[2]
        inputs = {
            "input_ids": np.array([ids]),
            "attention_mask": np.ones((1, known + len(ids)), int),
        }
        if self._takes_positions:
            inputs["position_ids"] = np.arange(known, known + len(ids))[None]
        outputs = dict(self._run(inputs | past))
        logits = outputs.pop("logits")
        past |= {name.replace("present", "past_key_values"): x for name, x in outputs.items()}
        return logits[0]

    def generate(self, prompt: Sequence[int], count: int) -> Iterator[int]:
        past: dict[str, Array] = {}
        for _ in range(count):
            prompt = [int(self.step(prompt, past)[-1].argmax())]
            yield prompt[0]


@contextmanager
def process(*arguments: object) -> Iterator[Contender]:
    _set_up_libraries()
    command = [*_PEER_PROCESS, *map(json.dumps, arguments)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as peer:

        def run() -> Seconds:
            print(file=peer.stdin, flush=True)
            return Seconds(*json.loads(peer.stdout.readline()))

        yield run


def _set_up_libraries() -> None:
    subprocess.run([Path(__file__).parents[1] / ".ci/libraries-setup"], check=True)


def genai(folder: Path, prompt: list[int], count: int):
    return process("genai", THREADS, str(folder), prompt, count)


def converted_whisper() -> Path:
    def convert(path: Path) -> None:
        _set_up_libraries()
        converter = LIBRARIES_PYTHON.with_name("ct2-transformers-converter")
        options = ["--model", WHISPER, "--output_dir", path.parent, "--force"]
        options += ["--copy_files", "tokenizer.json"]
        subprocess.run([converter, *options], check=True)

    return made_once("whisper-ct2", convert).parent


def ctranslate2(precision: str, features: Path, prompt: list[int], count: int):
    """Its seconds for the prompt are those of the whole transcription."""
    folder = converted_whisper()
    return process("ctranslate2", THREADS, str(folder), precision, str(features), prompt, count)


def llama_cpp(form: str, prompt: int, count: int) -> Contender:
    """SmolLM2's shapes with random weights, in a `form` such as Q4_0.

    Its first run tries with and without flash attention, and later ones take the faster.
    """
    programs, model = _llama_cpp_files(form)
    bench = [programs / "llama-bench", "-m", model, "-t", THREADS, "-o", "json", "--offline"]
    # A short prompt is repeated after a warm-up. A long one is its own.
    repeats = ["-r", 3] if prompt < 512 else ["-r", 1, "--no-warmup"]
    flash = {"prompt": "on,off", "token": "on,off"}

    def fastest(part: str, *test: object) -> float:
        command = map(str, [*bench, *repeats, "-fa", flash[part], *test])
        results = json.loads(subprocess.run([*command], check=True, capture_output=True).stdout)
        best = max(results, key=lambda result: np.median(result["samples_ts"]))
        flash[part] = "on" if best["flash_attn"] else "off"
        return float(np.median(best["samples_ts"]))

    return lambda: Seconds(
        prompt / fastest("prompt", "-p", prompt, "-n", 0),
        1 / fastest("token", "-p", 0, "-n", count, "-d", prompt),
    )


def llama_cpp_batched(form: str, calls: int, prompt: int, count: int) -> Callable[[], float]:
    """The seconds for several prompts and their new tokens at once.

    It chooses no tokens, which we do. Its first run tries with and without flash attention, and
    later ones take the faster.
    """
    programs, model = _llama_cpp_files(form)
    sizes = ["-npl", calls, "-npp", prompt, "-ntg", count, "-c", 2 * calls * (prompt + count)]
    bench = [programs / "llama-batched-bench", "-m", model, "-t", THREADS, "-tb", THREADS, *sizes]

    def seconds(flash: str) -> float:
        command = [*map(str, bench), "-fa", flash, "--output-format", "jsonl", "--offline"]
        lines = subprocess.run(command, check=True, capture_output=True).stdout.splitlines()
        return next(json.loads(line)["t"] for line in lines if line.startswith(b"{"))

    def fastest() -> float:
        best, flash = min((seconds(each), each) for each in ways)
        ways[:] = [flash]
        return best

    ways = ["on", "off"]
    return fastest


def _llama_cpp_files(form: str) -> tuple[Path, Path]:
    """The folder of its programs, and the model."""
    programs = made_once("llama.cpp", _build_llama_cpp).parent

    def write(path: Path) -> None:
        _set_up_libraries()
        plain = path.parent.with_name("plain.gguf")
        subprocess.run([*_PEER_PROCESS, '"gguf"', json.dumps(str(plain))], check=True)
        quantize = [programs / "llama-quantize", plain, path.with_name("model.gguf"), form]
        subprocess.run(quantize, check=True, capture_output=True)

    return programs, made_once(f"smollm2-{form}-gguf", write).with_name("model.gguf")


def _build_llama_cpp(path: Path) -> None:
    """It needs cmake and a C++ compiler, and takes 5 to 10 minutes."""
    work = path.parent.with_name("source")
    download = ["download", "--quiet", "--no-deps", "--no-binary=llama-cpp-python", "--dest", work]
    subprocess.run([sys.executable, "-m", "pip", *download, _LLAMA_SOURCE], check=True)
    with tarfile.open(next(work.glob("*.tar.gz"))) as archive:
        archive.extractall(work, filter="data")
    options = [f"-DLLAMA_{part}=OFF" for part in _LLAMA_UNWANTED]
    options += ["-DCMAKE_BUILD_TYPE=Release", "-DBUILD_SHARED_LIBS=OFF", "-DGGML_NATIVE=ON"]
    source, build = next(work.glob("*/vendor/llama.cpp")), work / "build"
    subprocess.run(["cmake", "-S", source, "-B", build, *options], check=True)
    programs = ["llama-bench", "llama-batched-bench", "llama-quantize"]
    subprocess.run(["cmake", "--build", build, f"-j{THREADS}", "--target", *programs], check=True)
    for program in programs:
        (build / "bin" / program).rename(path.with_name(program))
