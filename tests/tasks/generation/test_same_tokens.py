"""A cached prefix, speculation, batch mates and a tight budget change the work, and no token."""

import inspect
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics

import numpy as np
import pytest
from onnxruntime.quantization import quantize_dynamic

from benchmarks.decoders import export_folder as real_export
from benchmarks.suite import LIBRARIES_PYTHON
from onnxkiln import Generator, InputError, QueueFull
from onnxkiln.base.decoder import CHUNK
from onnxkiln.engine import stream as native_stream
from onnxkiln.tasks.generation import steps
from onnxkiln.tasks.generation.pace import Pace
from onnxkiln.tasks.generation.speculation import PromptLookup, best_count
from tests.support import decoders
from tests.support.chats import chat_folder
from tests.support.decoders import LAYERS, WIDTH, export_folder
from tests.support.long_decoders import BY_IF, greedy_without_a_cache, prompt_of, rotary_decoder
from tests.support.models import build, normal, save

TEXT = np.random.default_rng(0).integers(0, 256, 500).tolist()
POSITION_BYTES = 2 * LAYERS * WIDTH * 4
SAMPLED = {"temperature": 1.5, "seed": 3}
# Its state is the last two embeddings, which each step replaces.
RECURRENT = """(int64[B,N] input_ids, float[B,2,8] past_conv)
    => (float[B,N,259] logits, float[B,2,8] present_conv) {
    x = Gather(table, input_ids)
    all = Concat<axis = 1>(past_conv, x)
    present_conv = Slice(all, minus_two, far, axis)
    earlier = Slice(all, zero, minus_two, axis)
    mixed = Add(x, earlier)
    logits = MatMul(mixed, head)
}"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return chat_folder(tmp_path_factory.mktemp("chat"))


def plainly(folder, **options):
    return Generator(folder, speculate=False, prefix_cache=0, **{"target": "native"} | options)


@pytest.fixture(scope="module")
def plain(folder):
    with plainly(folder) as generator:
        yield generator


@pytest.fixture
def generator(folder):
    with Generator(folder, target="native") as generator:
        yield generator


@pytest.fixture
def fed(monkeypatch):
    """For each step, how many tokens each of its calls fed."""
    sizes, step = [], steps.step_together

    def spy(batch):
        sizes.append([each.request.inputs["input_ids"].size for each in batch])
        return step(batch)

    monkeypatch.setattr(steps, "step_together", spy)
    return sizes


def start(generator, prompt, count=10, **options):
    """Equal tokens then also have equal log-probabilities, to the last bit."""
    return generator.generate(prompt, count, stop=(), logprobs=0, **options)


def cached_tokens(generator, plain, prompt, count=10, **options):
    answer = start(generator, prompt, count, **options)
    assert list(answer) == list(start(plain, prompt, count, **options))
    return answer.usage.cached_tokens


def test_a_call_reads_only_what_no_recent_call_has_read(generator, plain, fed):
    first = [token.id for token in start(generator, TEXT[:200])]
    fed.clear()
    second = start(generator, TEXT[:200] + first + TEXT[:30])
    tokens = list(second)
    assert (second.usage.cached_tokens, fed[0]) == (209, [31])
    assert tokens == list(start(plain, TEXT[:200] + first + TEXT[:30]))
    # A branch, the same prompt again, and the first branch, which is still there.
    assert cached_tokens(generator, plain, TEXT[:100] + TEXT[:3], **SAMPLED) == 100
    assert cached_tokens(generator, plain, TEXT[:100] + TEXT[:3]) == 102
    assert cached_tokens(generator, plain, TEXT[:200] + first) == 209
    assert cached_tokens(generator, plain, TEXT[1:50]) == 0


def test_the_cache_evicts_the_least_recently_used_beyond_its_limit(folder, plain):
    a, b, c = TEXT[:100], TEXT[100:200], TEXT[200:300]
    with Generator(folder, target="native", prefix_cache=280 * POSITION_BYTES) as generator:
        found = [cached_tokens(generator, plain, prompt) for prompt in (a, b, a, c, a, b, TEXT, b)]
    assert found == [0, 0, 99, 0, 99, 0, 100, 99]


def test_a_running_call_shares_its_prompt(generator, plain):
    running = start(generator, TEXT[:150], 30)
    first = next(running)
    assert cached_tokens(generator, plain, TEXT[:120] + TEXT[:9]) == 120
    assert [first, *running] == list(start(plain, TEXT[:150], 30))


def test_calls_with_different_salts_share_nothing(generator, plain):
    running = start(generator, TEXT[:150], 30, cache_salt="a")
    next(running)
    salts = ["b", None, "a", "b", None]
    found = [cached_tokens(generator, plain, TEXT[:100], cache_salt=salt) for salt in salts]
    assert found == [0, 0, 99, 99, 99]
    with pytest.raises(InputError, match="cache_salt must be a string"):
        start(generator, TEXT[:100], cache_salt=7)


def test_onnx_runtime_reuses_only_whole_chunks_since_its_rounding_depends_on_the_cuts(folder):
    with Generator(folder, target="ort") as generator, plainly(folder, target="ort") as plain:
        found = [cached_tokens(generator, plain, TEXT[:n]) for n in (300, 400, 200)]
    assert found == [0, CHUNK, 0]


@pytest.mark.slow
def test_a_model_that_quantizes_a_whole_step_with_one_scale_saves_no_work(tmp_path, fed):
    folder, source = chat_folder(tmp_path / "quantized"), save(decoders.decoder(), tmp_path)
    quantize_dynamic(source, folder / "model.onnx", op_types_to_quantize=["MatMul"])
    with Generator(folder, target="native") as generator, plainly(folder) as plain:
        for length in (40, 50):
            assert cached_tokens(generator, plain, [65] * length, logit_bias={65: 99}) == 0
    assert {size for (size,) in fed} == {1, 40, 50}


def test_a_state_that_cannot_rewind_is_reused_from_its_snapshots(tmp_path):
    constants = {"minus_two": [-2], "far": [9999], "axis": [1], "zero": [0]}
    model = build(RECURRENT, constants | {"table": normal(259, 8), "head": normal(8, 259, seed=1)})
    folder = export_folder(tmp_path, {"model.onnx": model})
    with Generator(folder, target="native") as generator, plainly(folder) as plain:
        first = [token.id for token in start(generator, TEXT[:60])]
        prompts = (
            TEXT[:60] + first + [1],
            [*TEXT[:57], 1, 2],
            TEXT[:30] + TEXT[:20],
            [*TEXT[:30], 7],
        )
        assert [cached_tokens(generator, plain, each) for each in prompts] == [69, 52, 0, 30]


@pytest.mark.slow
def test_a_prefix_is_not_reused_across_a_change_of_the_rotary_table(tmp_path):
    model, text = rotary_decoder(BY_IF), prompt_of(340)
    files = {"model.onnx": model, "config.json": None, "tokenizer.json": None}
    with Generator(export_folder(tmp_path, files), target="native") as generator:
        for length, cached in ((250, 0), (320, 0), (340, 320), (280, 250)):
            answer = generator.generate(text[:length], 4, stop=())
            assert [token.id for token in answer] == greedy_without_a_cache(model, text[:length], 4)
            assert answer.usage.cached_tokens == cached


@pytest.mark.parametrize("sampling", [{}, SAMPLED])
def test_guesses_from_the_text_save_steps(generator, plain, fed, sampling):
    # One letter is repeated until its penalty lets another in.
    options = {"logit_bias": {65: 90, 66: 60}, "frequency_penalty": 0.5, **sampling}
    tokens = list(start(generator, TEXT[:20], 150, **options))
    assert len(fed) < 130 and sum(map(sum, fed)) > 20 + 149  # Some were right, and some wrong.
    assert tokens == list(start(plain, TEXT[:20], 150, **options))
    assert cached_tokens(generator, plain, TEXT[:20] + [token.id for token in tokens]) == 169


def test_a_lookup_guesses_only_while_that_pays():
    def count(lookup, tokens):
        guesses, chances = lookup.guess(tokens, 8)
        return guesses[: best_count(chances, 0.2)[0]]

    assert count(PromptLookup(), TEXT[:60] + TEXT[:20])[:4] == TEXT[20:24]
    assert count(PromptLookup(), TEXT[:60] + TEXT[:2]) == count(PromptLookup(), TEXT[:60]) == []
    lookup, tokens = PromptLookup(), TEXT[:20]
    for number in range(20):  # The same 16 tokens are followed by another each time.
        tokens = [*tokens, 300 + number, *TEXT[:16]]
        guessed = count(lookup, tokens)
    assert guessed == []


@pytest.mark.parametrize("sampling", [{}, SAMPLED])
def test_a_draft_saves_steps(folder, plain, fed, sampling):
    with Generator(folder, draft=folder, target="native") as generator:
        tokens = list(start(generator, TEXT[:20], 30, **sampling))
    assert any(2 < size < 20 for (size,) in fed)
    assert tokens == list(start(plain, TEXT[:20], 30, **sampling))


def test_a_draft_must_have_the_same_tokenizer(folder, tmp_path):
    other = decoders.tokenizer_json(["a", "b"], None, None)
    with pytest.raises(InputError, match="another tokenizer"):
        Generator(folder, draft=chat_folder(tmp_path, {"tokenizer.json": other}), target="native")


def test_a_long_prompt_is_read_in_pieces_between_the_steps_of_others(generator, plain, fed):
    running = start(generator, TEXT[:5], 30)
    first = [next(running), next(running)]
    fed.clear()
    tokens = list(start(generator, TEXT[100:], 3))
    shared = [sizes for sizes in fed if len(sizes) == 2]
    assert len(shared) >= 4 and all(sizes[0] == 1 for sizes in shared) and shared[0][1] < 32
    assert tokens == list(start(plain, TEXT[100:], 3))
    assert [*first, *running] == list(start(plain, TEXT[:5], 30))


@pytest.mark.parametrize("cached", [0, 100])
def test_a_new_calls_memory_is_touched_between_the_steps_of_others(
    generator, plain, fed, monkeypatch, cached
):
    """With no time to spare, that is one page before each step."""
    monkeypatch.setattr(Pace, "spare_seconds", lambda *_: 0.0)
    monkeypatch.setattr(native_stream, "_PREFAULT_BYTES", 4096)
    list(start(generator, TEXT[: cached + 1] + TEXT[200:300], 1))
    running = start(generator, TEXT[300:305], 20)
    first, prompt = next(running), [*TEXT[:cached], 1, 2]
    fed.clear()
    ended = start(generator, prompt, 2)
    tokens = list(ended)
    assert [len(sizes) for sizes in fed[:4]] == [1] * 4 and ended.usage.cached_tokens == cached
    assert tokens == list(start(plain, prompt, 2))
    assert [first, *running] == list(start(plain, TEXT[300:305], 20))


@pytest.mark.parametrize("token_seconds", [0.05, 0.3, 1.0])
def test_pieces_settle_at_a_few_steps_time(token_seconds):
    pace, pauses = Pace(), []
    for _ in range(60):
        tokens = pace.prefill_tokens(1)
        pauses.append(1 + tokens * token_seconds)
        pace.record(pauses[-1], 1, 0, tokens)
    assert 2 <= max(pauses[3:]) < 3


@pytest.mark.parametrize("target", ["native", pytest.param("ort", marks=pytest.mark.slow)])
def test_calls_take_turns_within_a_budget_of_memory(folder, fed, target):
    """Two fit at first. They then grow until only one does, and the other starts again."""
    calls = [(TEXT[n : n + 20], 262) for n in range(3)]
    with plainly(folder, target=target, threads=1) as plain:
        expected = [list(start(plain, *call, **SAMPLED)) for call in calls]
    fed.clear()
    with plainly(folder, target=target, threads=1, max_memory=556 * POSITION_BYTES) as generator:
        answers = [start(generator, *call, **SAMPLED) for call in calls[:2]]
        assert [*map(list, zip(*zip(*answers, strict=True), strict=True))] == expected[:2]
        with ThreadPoolExecutor(3) as pool:
            assert [
                *pool.map(lambda call: list(start(generator, *call, **SAMPLED)), calls)
            ] == expected
    assert max(map(len, fed)) == 2


def test_a_budget_bounds_a_text_and_refuses_a_prompt_that_does_not_fit(folder):
    with plainly(folder, max_memory=50 * POSITION_BYTES) as generator:
        answer = start(generator, TEXT[:40], None)
        assert (len(list(answer)), answer.finish_reason) == (10, "length")
        with pytest.raises(InputError, match=r"no room in max_memory, whose .* bytes hold 50"):
            start(generator, TEXT[:50])


def test_a_call_is_refused_when_the_queue_is_full(folder, monkeypatch):
    entered, release, step = threading.Event(), threading.Event(), steps.step_together
    monkeypatch.setattr(
        steps, "step_together", lambda s: (entered.set(), release.wait(), step(s))[2]
    )
    budget = {"max_memory": 50 * POSITION_BYTES, "max_queue": 0}
    with plainly(folder, **budget) as generator, ThreadPoolExecutor(1) as pool:
        running = pool.submit(list, start(generator, TEXT[:30]))
        try:
            assert entered.wait(60)
            with pytest.raises(QueueFull):
                next(start(generator, TEXT[:30]))
        finally:
            release.set()
        assert running.result() == list(start(generator, TEXT[:30]))


@pytest.mark.system
@pytest.mark.skipif(not LIBRARIES_PYTHON.exists(), reason="run .ci/libraries-setup")
def test_real_text_gets_the_same_tokens_in_four_bits(fed):
    """Its activations are rounded to 8 bits, so the least difference would grow into a token."""
    system = {"role": "system", "content": " ".join(topics["objects"].split())[:900]}
    code = inspect.getsource(textwrap.TextWrapper._munge_whitespace)
    questions = [f"Repeat this code:\n{code}", "What is an object?", "Tell a story."]
    calls = [
        ([system, {"role": "user", "content": question}], sampling)
        for question in questions
        for sampling in ({}, {"temperature": 0.8, "seed": 1})
    ]
    folder = real_export("smollm2-q4")
    with Generator(folder, target="native") as generator, plainly(folder) as plain:
        expected = [list(start(plain, prompt, 40, **sampling)) for prompt, sampling in calls]
        fed.clear()
        assert list(start(generator, calls[0][0], 40)) == expected[0]
        assert len(fed) < 38
        with ThreadPoolExecutor(len(calls)) as pool:
            answers = [start(generator, prompt, 40, **sampling) for prompt, sampling in calls]
            assert list(pool.map(list, answers)) == expected
        assert all(answer.usage.cached_tokens > 150 for answer in answers)
        said = {"role": "assistant", "content": "".join(token.text for token in expected[2])}
        turn = [*calls[2][0], said, {"role": "user", "content": "Go on."}]
        assert cached_tokens(generator, plain, turn) > answers[2].usage.prompt_tokens
