"""`Generator` beside other runtimes: SmolLM2, Whisper, and a decoder of a billion parameters."""

import contextlib
import statistics
import tempfile
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import onnxkiln
from benchmarks import contest, decoders, generation_peers
from benchmarks.contest import ORT, OURS, THREADS
from benchmarks.decoders import export_folder
from benchmarks.figures import Figure
from benchmarks.generation_peers import (
    CTRANSLATE,
    GENAI,
    LLAMA,
    Contender,
    OrtDecoder,
    Seconds,
    timed,
)
from benchmarks.peak import memory_reader
from benchmarks.suite import noise, tokens
from onnxkiln.base.specs import Array
from onnxkiln.tasks.folder import ModelFolder
from onnxkiln.tasks.generation.sampling import Sampler
from onnxkiln.tasks.tokenizer import Tokenizer
from onnxkiln.tools.bench.rounds import PAUSE_SECONDS, alternate

# For each kind of weights: the export, our precision, and llama.cpp's form.
WEIGHTS = {
    "4-bit": ("smollm2-q4", "f32", "Q4_0"),
    "8-bit": ("smollm2-optimum", "int8", "Q8_0"),
    "float32": ("smollm2-optimum", "f32", "F32"),
}
DECODING_GOALS = {"4-bit-128": 1.7, "4-bit-1920": 1.8, "8-bit-128": 1.55, "8-bit-1920": 1.5}
PROMPT_GOALS = {"4-bit-128": 2.1, "4-bit-1920": 2, "8-bit-128": 1.9, "8-bit-1920": 1.8}
NEW_TOKENS = 64
OVER_BEST = "speed over the best peer"
WHISPER_PROMPT = [50258, 50259, 50359, 50363]  # Transcribe English, with no timestamps.


def open_generator(model: str, precision: str = "f32") -> onnxkiln.Generator:
    """Speculation and the prefix cache are off. `chat.py` measures what they gain."""
    options = contest.options_for(model, precision=precision, speculate=False, prefix_cache=0)
    generator = onnxkiln.Generator(export_folder(model), **options)
    assert generator.report.precision == precision, generator.report.warnings
    return generator


def race(contenders: Mapping[str, Contender], rounds: int) -> dict[str, list[Seconds]]:
    times: dict[str, list[Seconds]] = {name: [] for name in contenders}
    for name in contenders.keys() - {LLAMA}:  # It starts anew for every run, and warms itself up.
        contenders[name]()
    for _ in range(rounds):
        for name, run in contenders.items():
            time.sleep(PAUSE_SECONDS)
            times[name].append(run())
    return times


def ours(generator: onnxkiln.Generator, prompt: list[int]) -> Seconds:
    return timed(generator.generate(prompt, NEW_TOKENS + 1, stop=()))


def prompt_of(length: int) -> list[int]:
    return tokens(1, length, 1000, 30000)[0].tolist()


def measure(row: str, quick: bool) -> list[Figure]:
    """A row is a kind of weights and the length of a prompt, as in "4-bit-128"."""
    weights, _, digits = row.rpartition("-")
    (model, precision, form), length = WEIGHTS[weights], int(digits)
    folder, prompt = export_folder(model), prompt_of(length)
    with contextlib.ExitStack() as stack:
        generator = stack.enter_context(open_generator(model, precision))
        contenders = {OURS: partial(ours, generator, prompt)}
        contenders[LLAMA] = generation_peers.llama_cpp(form, length, NEW_TOKENS)
        if weights == "4-bit":
            genai = generation_peers.genai(folder, prompt, NEW_TOKENS)
            contenders[GENAI] = stack.enter_context(genai)
        if precision == "f32":
            plain = OrtDecoder(folder)
            contenders[ORT] = lambda: timed(plain.generate(prompt, NEW_TOKENS + 1))
        times = race(contenders, 1 if quick else 5 if length < 512 else 3)
    prompts = {name: [length / run.prompt for run in runs] for name, runs in times.items()}
    steps = {name: [1 / run.token for run in runs] for name, runs in times.items()}
    return [
        *_rates(f"{weights}, decoding after {length:,}", steps, DECODING_GOALS.get(row, 1.1)),
        *_rates(f"{weights}, a prompt of {length:,}", prompts, PROMPT_GOALS.get(row)),
    ]


def _rates(title: str, rates: Mapping[str, list[float]], goal: float | None) -> list[Figure]:
    best = max(rates.keys() - {OURS}, key=lambda name: statistics.median(rates[name]))
    return [
        *(Figure.of(title, name, each) for name, each in rates.items()),
        contest.ratio(title, OVER_BEST, rates[OURS], rates[best], f"at least {goal}" * bool(goal)),
    ]


def measure_whisper(quick: bool) -> list[Figure]:
    """The peer is CTranslate2 in whichever of its precisions is the faster."""
    features, count, precisions = noise(1, 80, 3000, scale=0.5), 100, ("float32", "int8")

    def transcribe(generator: onnxkiln.Generator) -> Seconds:
        start, inputs = time.perf_counter(), {"input_features": features}
        assert len([*generator.generate(WHISPER_PROMPT, count, stop=(), inputs=inputs)]) == count
        return Seconds(time.perf_counter() - start, 0)

    with contextlib.ExitStack() as stack:
        path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "features.npy")
        np.save(path, features)
        contenders = {}
        for name, precision in zip(precisions, ("f32", "int8"), strict=True):
            generator = stack.enter_context(open_generator("whisper-optimum", precision))
            peer = generation_peers.ctranslate2(name, path, WHISPER_PROMPT, count)
            contenders[f"{OURS} {name}"] = partial(transcribe, generator)
            contenders[f"{CTRANSLATE} {name}"] = stack.enter_context(peer)
        runs = race(contenders, contest.rounds(quick))
    times = {name: [run.prompt for run in each] for name, each in runs.items()}
    best = min((times[f"{CTRANSLATE} {name}"] for name in precisions), key=statistics.median)
    figures = []
    for name, goal in zip(precisions, ("at least 1.2", "at least 2.2"), strict=True):
        title = f"Whisper tiny in {name}"
        figures += contest.milliseconds(
            title, {n: times[f"{n} {name}"] for n in (OURS, CTRANSLATE)}
        )
        figures.append(contest.ratio(title, OVER_BEST, best, times[f"{OURS} {name}"], goal))
    return figures


def measure_quality(quick: bool) -> list[Figure]:
    """Each position's distribution beside that of float32 on ONNX Runtime, on Python's manual."""
    folder = export_folder("smollm2-optimum")
    tokenizer, exact = Tokenizer(ModelFolder(folder)), OrtDecoder(folder)
    subjects = ("execmodel", "objects", "exceptions", "import")[: 1 if quick else 4]
    passages = [tokenizer.encode(" ".join(topics[name].split()))[:320] for name in subjects]
    expected = [exact.step(passage, {}) for passage in passages]
    figures = []
    for weights, (model, precision, _) in WEIGHTS.items():
        goal = {"4-bit": "no worse than ORT", "8-bit": "at least 97"}.get(weights, "")
        options = contest.options_for(model, precision=precision)
        with onnxkiln.load(export_folder(model) / "model.onnx", **options) as session:
            found = (_streamed(session, passage) for passage in passages)
            figures += _agreement(f"{weights}, {OURS}", found, expected, goal)
        if weights == "4-bit":
            peer = OrtDecoder(export_folder(model))
            found = (peer.step(passage, {}) for passage in passages)
            figures += _agreement(f"{weights}, {ORT}", found, expected, "")
    count, prompt = 8 if quick else 128, passages[0][:16]
    with open_generator("smollm2-optimum") as generator:
        pairs = zip(
            generator.generate(prompt, count, stop=()), exact.generate(prompt, count), strict=True
        )
        same = sum(token.id == theirs for token, theirs in pairs)
    name = "greedy tokens equal to ORT's"
    return [*figures, Figure(f"float32, {OURS}", name, 100 * same / count, "%", goal="100")]


def _streamed(session: onnxkiln.Session, ids: list[int]) -> Array:
    """The logits for every position. The last ones come a token at a time, as in generating."""
    takes, logits = {spec.name for spec in session.inputs}, []
    with session.stream() as stream:
        for end in range(len(ids) - NEW_TOKENS, len(ids) + 1):
            inputs = {
                "input_ids": [ids[stream.length : end]],
                "attention_mask": np.ones((1, end), np.int64),
                "position_ids": np.arange(stream.length, end)[None],
            }
            logits.append(stream.run({n: x for n, x in inputs.items() if n in takes})["logits"][0])
    return np.concatenate(logits)


def _agreement(
    title: str, found: Iterable[Array], expected: list[Array], goal: str
) -> list[Figure]:
    def log_softmax(logits: Array) -> Array:
        shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))

    divergences, agreements = [], []
    for actual, exact in zip(found, expected, strict=True):
        p, q = log_softmax(exact), log_softmax(actual)
        divergences += [*(np.exp(p) * (p - q)).sum(-1)]
        agreements += [*(actual.argmax(-1) == exact.argmax(-1))]
    return [
        Figure(title, "mean KL divergence", float(np.mean(divergences))),
        Figure(title, "top-1 agreement", 100 * float(np.mean(agreements)), "%", goal=goal),
    ]


def measure_steps(row: str, quick: bool) -> list[Figure]:
    return {"eight": _eight, "sampling": _sampling, "billion": _billion}[row](quick)


def _eight(quick: bool) -> list[Figure]:
    """Short prompts and 128 new tokens each, from eight threads and from one."""
    title, count = "Eight 4-bit generations at once", 128
    with open_generator("smollm2-q4") as generator, ThreadPoolExecutor(8) as pool:

        def generate(number: int) -> int:
            return len([*generator.generate(prompt_of(16)[number:], count, stop=())])

        calls = {"one": partial(generate, 0), "eight": lambda: sum(pool.map(generate, range(8)))}
        times = alternate(calls, contest.rounds(quick))
    one, eight = ([n * count / t for t in times[name]] for name, n in (("one", 1), ("eight", 8)))
    return [
        Figure.of(title, "measured", eight, "tokens/s"),
        Figure.of(title, "beside", one, "tokens/s for one"),
        contest.ratio(title, "ratio", eight, one, "at least 3"),
    ]


def _sampling(quick: bool) -> list[Figure]:
    """The slowest way to sample, on the logits of real text."""
    title, folder = "Sampling a token", export_folder("smollm2-q4")
    passage = Tokenizer(ModelFolder(folder)).encode(" ".join(topics["objects"].split()))[:128]
    rows = OrtDecoder(folder).step(passage, {})[-NEW_TOKENS:]
    ways = [(0.0, None, None), (1.0, None, None), (0.8, 40, 0.9), (0.8, None, 0.9), (1, None, 0.95)]

    def sample(way: tuple) -> float:
        sampler, total = Sampler(*way, seed=0), 0.0
        for row in rows:
            logits, start = row.copy(), time.perf_counter()  # A step leaves them in the cache.
            sampler.choose(logits)
            total += time.perf_counter() - start
        return 1e6 * total / len(rows)

    with open_generator("smollm2-q4") as generator:
        rounds = range(contest.rounds(quick))
        pairs = [(max(map(sample, ways)), 1e6 * ours(generator, passage).token) for _ in rounds]
    return [
        Figure.of(title, "measured", (sampling for sampling, _ in pairs), "µs"),
        Figure.of(title, "beside", (step for _, step in pairs), "µs for a 4-bit step"),
        Figure.of(title, "ratio", (100 * a / b for a, b in pairs), "%", "under 5"),
    ]


def _billion(quick: bool) -> list[Figure]:
    """A token reads 4.5 bits for each weight, and the keys and values of its past."""
    title, prompt = "A billion parameters at 4 bits", prompt_of(32)
    shape = decoders.BILLION
    kv_width = 2 * shape.kv_heads * shape.head_size
    layer = shape.width * (2 * shape.width + kv_width + 3 * shape.hidden)
    weights = shape.layers * layer + shape.vocabulary * shape.width
    past = (len(prompt) + NEW_TOKENS / 2) * shape.layers * kv_width * 4
    size = weights * 4.5 / 8 + past
    with open_generator("billion-q4") as generator, memory_reader(int(size), THREADS) as read:
        times = race({OURS: partial(ours, generator, prompt), "memory": read}, 1 if quick else 5)
    rates = [size / run.token / 1e9 for run in times[OURS]]
    peaks = [size / seconds / 1e9 for seconds in times["memory"]]
    shares = (100 * rate / peak for rate, peak in zip(rates, peaks, strict=True))
    return [
        Figure.of(title, "measured", rates, "GB/s"),
        Figure.of(title, "beside", peaks, "GB/s for a loop that only reads"),
        Figure.of(title, "ratio", shares, "%", "at least 75"),
    ]
