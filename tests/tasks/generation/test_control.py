"""Penalties, log-probabilities, schemas, and what an answer says about how it ended."""

import json
import math

import numpy as np
import pytest

from onnxkiln import Generator, InputError
from onnxkiln.tasks.generation.sampling import Sampler
from tests.support.chats import chat_folder
from tests.support.decoders import CONTEXT, END, greedy, logits_of

PROMPT = [40, 3, 200, 17, 5]
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"$ref": "#/$defs/age"},
        "pets": {"type": "array", "items": {"enum": ["cat", "héron"]}, "maxItems": 2},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
    "$defs": {"age": {"type": "integer", "minimum": 0, "maximum": 120}},
}


@pytest.fixture(scope="module")
def generator(tmp_path_factory):
    with Generator(chat_folder(tmp_path_factory.mktemp("chat")), target="native") as generator:
        yield generator


def ids(generator, *arguments, **options):
    return [token.id for token in generator.generate(*arguments, stop=(), **options)]


def by_definition(count, change):
    """Greedy tokens from ONNX Runtime's logits, after `change(logits, prompt, answer)`."""
    answer = []
    for _ in range(count):
        logits = logits_of(PROMPT + answer)[0, -1].astype(np.float64)
        change(logits, answer)
        answer.append(int(logits.argmax()))
    return answer


def test_penalties_and_biases_follow_their_definitions(generator):
    def change(logits, answer):
        logits[7] += 9
        logits[PROMPT[0]] += 11
        for token in set(PROMPT + answer):
            logits[token] *= 1 / 1.1 if logits[token] > 0 else 1.1
        for token in set(answer):
            logits[token] -= 0.5 + 0.8 * answer.count(token)

    options = {"repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.8}
    found = ids(generator, PROMPT, 20, logit_bias={7: 9, "40": 11.0}, **options)
    assert found == by_definition(20, change)
    assert found != ids(generator, PROMPT, 20, logit_bias={7: 9, 40: 11})


def test_min_p_keeps_the_tokens_with_that_share_of_the_likeliest():
    logits = np.log(np.float32([0.5, 0.3, 0.11, 0.09]))
    for temperature, kept in ((1, {0, 1, 2}), (0.5, {0, 1})):
        sampler = Sampler(temperature, None, None, 0, min_p=0.2)
        assert {sampler.choose(logits) for _ in range(300)} == kept


def test_none_takes_the_models_own_settings(tmp_path, generator):
    sampling = {"temperature": 3.0, "top_k": 9, "top_p": 0.95}
    own = {"min_p": 0.3, "repetition_penalty": 1.5}
    config = {"do_sample": True, **sampling, **own}
    with Generator(
        chat_folder(tmp_path, {"generation_config.json": config}), target="native"
    ) as it:
        assert it.sampling == sampling
        assert ids(it, PROMPT, 20, None, seed=1) == ids(
            generator, PROMPT, 20, seed=1, **sampling, **own
        )
        assert ids(it, PROMPT, 12, repetition_penalty=1) == greedy(PROMPT, 12)
    assert ids(generator, PROMPT, 12, None) == greedy(PROMPT, 12)


def test_logprobs_are_those_of_the_models_own_logits(generator):
    options = {"seed": 0, "stop": (), "logprobs": 3, "logit_bias": {65: 8}}
    tokens = list(generator.generate(PROMPT, 8, 2.0, **options))
    logits = logits_of(PROMPT + [token.id for token in tokens])[0, len(PROMPT) - 1 :]
    for token, row in zip(
        tokens, logits - np.log(np.exp(logits).sum(-1, keepdims=True)), strict=False
    ):
        assert token.logprob == pytest.approx(row[token.id], abs=1e-3)
        assert [each.id for each in token.top_logprobs] == np.argsort(-row)[:3].tolist()
        for each in token.top_logprobs:
            assert each.logprob == pytest.approx(row[each.id], abs=1e-3)
            assert each.id >= 128 or each.text == chr(each.id)
    assert next(generator.generate(PROMPT, logprobs=True)).logprob < 0
    assert next(generator.generate(PROMPT))[2:] == (None, ())
    assert generator.token_bytes(200) == bytes([200])


def test_an_answer_tells_why_it_ended_and_counts_its_tokens(generator):
    def ending(*arguments, **options):
        answer = generator.generate(*arguments, **options)
        assert answer.finish_reason is None
        count = len(list(answer))
        assert list(answer) == [] and answer.usage.completion_tokens == count
        return answer.finish_reason, answer.usage.prompt_tokens, count

    assert ending(PROMPT, 3, stop=()) == ("length", 5, 3)
    assert ending(PROMPT, 0) == ("length", 5, 0)
    assert ending([1] * (CONTEXT - 2), None, stop=()) == ("length", CONTEXT - 2, 2)
    assert ending(PROMPT, 1, logit_bias={END: 100}) == ("stop", 5, 0)
    assert ending(PROMPT, 3, logit_bias={65: 100}, stop="AAA") == ("stop", 5, 0)
    assert ending(PROMPT, 2, logit_bias={65: 100}, stop="AAA") == ("length", 5, 2)


@pytest.mark.parametrize("seed", range(4))
def test_a_schema_holds_even_a_random_model(generator, seed):
    answer = generator.generate(
        PROMPT, 200, 2.0, seed=seed, schema=PERSON, stop=() if seed else None
    )
    person = json.loads("".join(token.text for token in answer))
    assert answer.finish_reason == "stop" and list(person) == ["name", "age", "pets"]
    assert len(person["name"]) <= 6 and person["age"] in range(121)
    assert set(person["pets"]) <= {"cat", "héron"}


def test_a_schema_outranks_a_bias_that_bans_what_it_needs(generator):
    banned = {END: -math.inf, ord("7"): -math.inf}
    answer = generator.generate(PROMPT, schema={"const": 7}, logit_bias=banned)
    assert [token.text for token in answer] == ["7"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"min_p": 2}, "min_p"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"presence_penalty": math.nan}, "presence_penalty"),
        ({"frequency_penalty": "1"}, "frequency_penalty"),
        ({"logit_bias": [1]}, "logit_bias must be a dict"),
        ({"logit_bias": {259: 1}}, "not a token id below 259"),
        ({"logit_bias": {1: math.inf}}, "too large"),
        ({"logprobs": -1}, "logprobs"),
        ({"schema": "object"}, "JSON Schema as a dict"),
        ({"schema": {"type": "nope"}}, "cannot be enforced: Invalid type: nope"),
        ({"schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"schema": {"enum": {1}}}, "not JSON"),
        ({"tools": [{"name": "f"}]}, "list of messages"),
        ({"tools": [{"type": "function"}]}, "a tool must be like"),
        ({"tools": [{"name": "f"}] * 2 + [{"name": "f"}]}, 'two tools are named "f"'),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": [{"name": "f"}], "tool_choice": "g"}, "tool_choice must be"),
    ],
)
def test_wrong_controls_are_refused_at_the_call(generator, arguments, message):
    with pytest.raises(InputError, match=message):
        generator.generate(PROMPT, **arguments)
