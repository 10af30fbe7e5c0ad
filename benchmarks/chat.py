"""What a chat gains from the prefix cache, speculation and batching, on SmolLM2 and real text."""

import inspect
import itertools
import statistics
import textwrap
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pydoc_data.topics import topics

import onnxkiln
from benchmarks import contest, generation_peers
from benchmarks.contest import OURS
from benchmarks.decoders import export_folder
from benchmarks.figures import Figure
from benchmarks.generation import race
from benchmarks.generation_peers import LLAMA
from onnxkiln.tasks.generation.generator import tokenizer_of
from onnxkiln.tools.bench.rounds import alternate

MODEL = "smollm2-q4"
QUESTIONS = (
    "Why is the sky blue?",
    "Write a short story about a lighthouse keeper.",
    "How do I bake bread at home?",
    "Explain how a bill becomes a law.",
)
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer"},
        "hobbies": {"type": "array", "items": {"type": "string"}, "maxItems": 4},
        "biography": {"type": "string"},
    },
    "required": ["name", "age", "hobbies", "biography"],
    "additionalProperties": False,
}


def measure(row: str, quick: bool) -> list[Figure]:
    return ROWS[row](1 if quick else 5)


def _open(**options: object) -> onnxkiln.Generator:
    return onnxkiln.Generator(export_folder(MODEL), **contest.options_for(MODEL), **options)


def _user(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def _manual(generator: onnxkiln.Generator, tokens: int) -> str:
    """So many tokens of Python's manual."""
    tokenizer = tokenizer_of(generator)
    text = " ".join(" ".join(topics[name] for name in ("objects", "execmodel")).split())
    return tokenizer.decode(tokenizer.encode(text)[:tokens])


def _timed(ask: Callable[[], object]) -> tuple[list, list[float]]:
    """The tokens, and the seconds until each one since the last, or since the call."""
    tokens, times = [], [time.perf_counter()]
    for token in ask():
        times.append(time.perf_counter())
        tokens.append(token)
    return tokens, [later - earlier for earlier, later in itertools.pairwise(times)]


def _compared(title: str, unit: str, ours: list, beside: list, what: str, ratio: list, goal: str):
    return [
        Figure.of(title, "measured", ours, unit),
        Figure.of(title, "beside", beside, f"{unit} {what}"),
        Figure.of(title, "ratio", ratio, "×", goal),
    ]


def _over(a: list[float], b: list[float]) -> list[float]:
    return [x / y for x, y in zip(a, b, strict=True)]


def _second_turn(rounds: int) -> list[Figure]:
    first, second = [], []
    with _open() as generator:
        manual = _manual(generator, 1000)
        for number in range(rounds + 1):  # Each system prompt is new from its first token on.
            chat = [{"role": "system", "content": f"{number}. {manual}"}, *_user(QUESTIONS[0])]
            tokens, gaps = _timed(partial(generator.generate, chat, 48))
            first.append(1000 * gaps[0])
            chat += [{"role": "assistant", "content": "".join(token.text for token in tokens)}]
            _, gaps = _timed(partial(generator.generate, chat + _user(QUESTIONS[2]), 1))
            second.append(1000 * gaps[0])
    title, first, second = "First token of a second turn, after 1,000", first[1:], second[1:]
    return _compared(
        title, "ms", second, first, "in the first", _over(first, second), "at least 10"
    )


def _speculation(title: str, prompts: list[str], goal: str, rounds: int) -> list[Figure]:
    """The rate of decoding, without the prompt. Both must give the same tokens."""
    rates: dict[bool, list[float]] = {True: [], False: []}
    with _open() as guessing, _open(speculate=False) as plain:
        for _ in range(rounds):
            runs = {True: [], False: []}
            for prompt, generator in itertools.product(prompts, (guessing, plain)):
                ask = partial(generator.generate, _user(prompt), 160)
                runs[generator is guessing].append(_timed(ask))
            assert [tokens for tokens, _ in runs[True]] == [tokens for tokens, _ in runs[False]]
            for speculates, each in runs.items():
                steps = [gap for _, gaps in each for gap in gaps[1:]]
                rates[speculates].append(len(steps) / sum(steps))
    ratio = _over(rates[True], rates[False])
    return _compared(title, "tokens/s", rates[True], rates[False], "without", ratio, goal)


def _edit(rounds: int) -> list[Figure]:
    wrapper = textwrap.TextWrapper
    edits = {
        "rename `text` to `line`": wrapper._munge_whitespace,
        "rename `chunks` to `words`": wrapper._fix_sentence_endings,
        "rename `prefix` to `margin`": textwrap.indent,
    }
    prompts = [
        f"```python\n{textwrap.dedent(inspect.getsource(function))}```\n"
        f"Write this function again, but {edit}."
        for edit, function in edits.items()
    ]
    return _speculation("Speculation, editing code", prompts, "at least 2", rounds)


def _prose(rounds: int) -> list[Figure]:
    return _speculation("Speculation, free answers", [*QUESTIONS], "at least 0.97", rounds)


def _schema(rounds: int) -> list[Figure]:
    prompt, held, free = _user("Describe a sailor as JSON, with a long biography."), [], []
    with _open(speculate=False) as generator:
        for _ in range(rounds):
            tokens, gaps = _timed(partial(generator.generate, prompt, 120, schema=PERSON))
            held.append(1000 * statistics.mean(gaps[1:]))
            _, gaps = _timed(partial(generator.generate, prompt, len(tokens), stop=()))
            free.append(1000 * statistics.mean(gaps[1:]))
    title = "A step under a JSON Schema"
    return _compared(title, "ms", held, free, "without", _over(held, free), "under 1.1")


def _pause(rounds: int) -> list[Figure]:
    """The longest wait for a token while another call's prompt is read, and the usual one."""
    longest, usual = [], []
    with _open(speculate=False, prefix_cache=0) as generator, ThreadPoolExecutor(1) as pool:
        prompt = tokenizer_of(generator).encode(_manual(generator, 1800))
        for _ in range(rounds):
            running = generator.generate(_user(QUESTIONS[1]), None, stop=())
            _, gaps = _timed(partial(itertools.islice, running, 64))
            usual.append(1000 * statistics.median(gaps))
            other = pool.submit(list, generator.generate(prompt, 1))
            meanwhile = partial(itertools.takewhile, lambda _, o=other: not o.done(), running)
            longest.append(1000 * max(_timed(meanwhile)[1]))
            running.close()
    title = "Longest pause for a prompt of 1,800"
    return _compared(title, "ms", longest, usual, "a step", _over(longest, usual), "at most 5")


def _sixteen(rounds: int, with_peer: bool = False) -> list[Figure]:
    """Prompts of 32 tokens of real text, and 128 new tokens each. The time includes the prompts."""
    calls, length, count = 16, 32, 128
    with _open(speculate=False, prefix_cache=0) as generator, ThreadPoolExecutor(calls) as pool:
        text = tokenizer_of(generator).encode(_manual(generator, 1000))

        def generate(number: int) -> None:
            list(generator.generate(text[number * length :][:length], count, stop=()))

        def all_at_once() -> float:
            start = time.perf_counter()
            list(pool.map(generate, range(calls)))
            return time.perf_counter() - start

        if with_peer:
            peer = generation_peers.llama_cpp_batched("Q4_0", calls, length, count)
            runs = race({OURS: all_at_once, LLAMA: peer}, rounds)
            ours, theirs = ([calls * count / t for t in runs[name]] for name in (OURS, LLAMA))
            title, ratio = "Sixteen at once, against llama.cpp", _over(ours, theirs)
            return _compared(title, "tokens/s", ours, theirs, "in llama.cpp", ratio, "at least 1.5")
        times = alternate({OURS: all_at_once, "one": partial(generate, 0)}, rounds)
    ours = [calls * count / seconds for seconds in times[OURS]]
    one = [count / seconds for seconds in times["one"]]
    return _compared("Sixteen at once", "tokens/s", ours, one, "for one", _over(ours, one), "")


ROWS: dict[str, Callable[[int], list[Figure]]] = {
    "second-turn": _second_turn,
    "edit": _edit,
    "prose": _prose,
    "schema": _schema,
    "pause": _pause,
    "sixteen": _sixteen,
    "sixteen-llama": partial(_sixteen, with_peer=True),
}
