"""Embedding and transcribing from end to end, beside the libraries that people use for them."""

import contextlib
import json
import random
import re
import statistics
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import onnxkiln
from benchmarks import contest, generation_peers
from benchmarks.contest import OURS, THREADS
from benchmarks.decoders import export_folder
from benchmarks.figures import Figure
from benchmarks.suite import made_once
from onnxkiln.tools.bench.rounds import alternate

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
PEERS = ("sentence-transformers", "fastembed")
SORTED = "fastembed, sorted"  # By the caller, which spares it most of its padding.
OVER_BEST = "speed over the best peer"


def sentences(count: int) -> list[str]:
    """From Python's manual, in a fixed random order. They have 4 to 60 words."""
    text = " ".join(" ".join(topics.values()).split())
    plain = re.findall(r"(?<=\. )[A-Z][a-z ,]+\.", text)
    found = sorted({each for each in plain if 4 <= len(each.split()) <= 60})
    pick = random.Random(0)
    return [*pick.sample(found, len(found)), *pick.choices(found, k=count)][:count]


def minilm_folder() -> Path:
    """sentence-transformers' own configs, with the hub's ONNX export of the same weights."""

    def download(path: Path) -> None:
        from huggingface_hub import hf_hub_download, snapshot_download

        snapshot_download(MINILM, local_dir=path.parent, allow_patterns=["*.json", "vocab.txt"])
        model = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
        (path.parent / "onnx").mkdir()
        (path.parent / "onnx/model.onnx").write_bytes(Path(model).read_bytes())

    return made_once("minilm-sentence-transformers", download).parent


def speech(path: Path, seconds: float) -> str:
    """Have espeak-ng read for about that long, and return what it read."""
    words = " ".join(sentences(200)).split()[: round(seconds * 2.75)]
    text = " ".join(words).rpartition(".")[0] + "."
    subprocess.run(
        ["espeak-ng", "-v", "en-us", "-w", path, "--stdin"], input=text.encode(), check=True
    )
    return text


def word_errors(heard: str, said: str) -> tuple[int, int]:
    """The words that were changed, dropped or added, and the words that were said."""
    ours, theirs = (re.findall(r"[a-z0-9']+", text.lower()) for text in (heard, said))
    distances = list(range(len(theirs) + 1))
    for count, word in enumerate(ours, 1):
        before, distances = distances, [count]
        for at, other in enumerate(theirs):
            distances.append(
                min(before[at] + (word != other), before[at + 1] + 1, distances[-1] + 1)
            )
    return distances[-1], len(theirs)


def measure_embedding(quick: bool) -> list[Figure]:
    """Each peer has the batch size at which it is fastest."""
    texts, title = sentences(1000), "MiniLM, 1,000 sentences"
    with contextlib.ExitStack() as stack:
        path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "texts.json")
        path.write_text(json.dumps(texts))
        options = contest.options_for("minilm")
        embedder = stack.enter_context(onnxkiln.Embedder(minilm_folder(), **options))
        runs = {OURS: lambda: embedder.embed(texts)}
        for name in (*PEERS, SORTED):
            arguments = name, THREADS, MINILM, str(minilm_folder()), str(path)
            runs[name] = stack.enter_context(generation_peers.process("embedding", *arguments))
        times = alternate(runs, contest.rounds(quick))
        error = np.abs(embedder.embed(texts) - np.load(path.with_name("sentence-transformers.npy")))
    best = min((times[name] for name in PEERS), key=statistics.median)
    return [
        *contest.milliseconds(title, times),
        contest.ratio(title, OVER_BEST, best, times[OURS], "at least 2"),
        contest.ratio(title, f"speed over {SORTED}", times[SORTED], times[OURS]),
        Figure(title, "largest difference", float(error.max()), goal="at most 1e-4"),
    ]


def measure_transcription(quick: bool) -> list[Figure]:
    """Both decode greedily in float32, with timestamps, retries and the text so far as a prompt."""
    title, heard = "Whisper tiny, five minutes of speech", {}
    with contextlib.ExitStack() as stack:
        path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "speech.wav")
        said, options = speech(path, 300), contest.options_for("whisper-optimum")
        ours = stack.enter_context(
            onnxkiln.Transcriber(export_folder("whisper-optimum"), **options)
        )

        def transcribe() -> None:
            heard[OURS] = "".join(segment.text for segment in ours.transcribe(path))

        arguments = THREADS, str(generation_peers.converted_whisper()), str(path)
        peer = stack.enter_context(generation_peers.process("faster_whisper", *arguments))
        times = alternate({OURS: transcribe, "faster-whisper": peer}, min(contest.rounds(quick), 3))
        heard["faster-whisper"] = path.with_suffix(".txt").read_text("utf-8")
    errors = {name: word_errors(text, said) for name, text in heard.items()}
    return [
        *contest.milliseconds(title, times),
        contest.ratio(title, OVER_BEST, times["faster-whisper"], times[OURS], "at least 2"),
        *(Figure(title, f"{n}: wrong words", 100 * a / b, "%") for n, (a, b) in errors.items()),
    ]
