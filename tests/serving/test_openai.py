"""The routes under /v1, through the real `openai` client. Its own types check every answer."""

import base64
import http.client
import json
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import openai
import pytest
from openai.types import Completion, CreateEmbeddingResponse, Model
from openai.types.audio import Transcription, TranscriptionVerbose
from openai.types.chat import ChatCompletion, ChatCompletionChunk, completion_create_params
from openai.types.shared import ErrorObject
from pydantic import BaseModel

import onnxkiln
from onnxkiln.serving.http.openai import requests
from tests.support.chats import ECHO_TEMPLATE, chat_folder, echo_folder
from tests.support.decoders import END
from tests.support.encoders import embedding_folder, encoder, reranking_folder, token_vectors
from tests.support.models import build
from tests.support.servers import eventually, serving
from tests.support.speech import beeps, whisper_folder, write_wav

NATIVE = ("--target", "native")
HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"logit_bias": {str(END): -100}}
SAMPLING = {"do_sample": True, "temperature": 1.5, "top_k": 20}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "parameters": {
                "type": "object",
                "properties": {"city": {"enum": ["Oslo", "Köln"]}},
                "required": ["city"],
                "additionalProperties": False,
            },
        },
    }
]
OSLO = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'


def client_of(server, key="unused"):
    return openai.OpenAI(
        base_url=f"http://127.0.0.1:{server.port}/v1", api_key=key, max_retries=0, timeout=300
    )


def checked(kind, answer):
    """The client builds its objects without checking them."""
    return kind.model_validate(answer.to_dict(), strict=True)


def counted(server, model, status):
    line = rf'onnxkiln_requests_total{{model="{model}",status="{status}"}} (\d+)'
    found = re.search(line, server.ask("/metrics")[1].decode())
    return int(found[1]) if found else 0


def endless_folder(folder):
    """A model that repeats its last token, and has no context that would end that."""
    model = build(
        "(int64[1,N] input_ids) => (float[1,1,258] logits)"
        "{ last = Gather <axis = 1> (input_ids, end)  logits = Gather(eye, last) }",
        {"end": [-1], "eye": np.eye(258, dtype=np.float32)},
    )
    return chat_folder(folder, {"model.onnx": model, "config.json": {"eos_token_id": END}})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    chat_folder(folder / "chat", {"generation_config.json": SAMPLING})
    echo_folder(folder / "echo", {"chat_template.jinja": ECHO_TEMPLATE})
    embedding_folder(folder / "embed")
    embedding_folder(folder / "plain", {"modules.json": None})
    reranking_folder(folder / "rerank")
    whisper_folder(folder / "whisper")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, *NATIVE, "--max-audio", 40, "--pooling", "cls") as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with client_of(server) as client:
        yield client


@pytest.fixture(scope="module")
def generator(folder):
    with onnxkiln.Generator(folder / "chat", target="native") as generator:
        yield generator


def test_each_folder_is_listed_as_a_model(client):
    listed = [checked(Model, model).id for model in client.models.list()]
    assert listed == ["chat", "echo", "embed", "plain", "rerank", "whisper"]
    assert client.models.retrieve("chat").id == "chat"


def test_only_requests_of_the_same_sender_share_the_prefix_cache(server, client):
    def cached(client, **sender):
        asked = {"model": "chat", "prompt": "My secret is 1234", "max_tokens": 1}
        answer = client.completions.create(**asked, extra_body=sender).to_dict()
        return answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    fields = ("user", "safety_identifier", "prompt_cache_key", "cache_salt")
    with client_of(server, "another key") as other:
        senders = [(client, {}), (other, {}), *((client, {field: "a"}) for field in fields)]
        assert [cached(each, **sender) for each, sender in senders] == [0] * 6
        assert all(cached(each, **sender) > 10 for each, sender in senders)


def test_a_chat_gives_the_generators_tokens_whole_and_streamed(client, generator):
    answer = generator.generate(HELLO, 12, logprobs=2, **ENDLESS)
    tokens = list(answer)
    asked = {"model": "chat", "messages": HELLO, "temperature": 0, "max_completion_tokens": 12}
    asked |= {"logprobs": True, "top_logprobs": 2, **ENDLESS}

    whole = checked(ChatCompletion, client.chat.completions.create(**asked))
    [choice] = whole.choices
    assert choice.message.content == "".join(token.text for token in tokens)
    assert choice.finish_reason == "length"
    assert [each.logprob for each in choice.logprobs.content] == [t.logprob for t in tokens]
    assert [each.bytes for each in choice.logprobs.content] == [[t.id] for t in tokens]
    assert {len(each.top_logprobs) for each in choice.logprobs.content} == {2}
    prompt = answer.usage.prompt_tokens
    assert (whole.usage.prompt_tokens, whole.usage.total_tokens) == (prompt, prompt + 12)

    stream = client.chat.completions.create(
        **asked, stream=True, stream_options={"include_usage": True}
    )
    *chunks, last = (checked(ChatCompletionChunk, chunk) for chunk in stream)
    assert "".join(c.choices[0].delta.content or "" for c in chunks) == choice.message.content
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [c.choices[0].finish_reason for c in chunks] == [None] * 12 + ["length"]
    assert (last.choices, last.usage.completion_tokens) == ([], 12)
    assert last.usage.prompt_tokens_details.cached_tokens > 0


def test_omitted_sampling_fields_are_the_models_own(client, generator):
    def text(**sampling):
        return "".join(t.text for t in generator.generate(HELLO, 16, **sampling, **ENDLESS))

    asked = {"model": "chat", "messages": HELLO, "max_tokens": 16, "seed": 7, **ENDLESS}
    first, second = client.chat.completions.create(**asked, n=2).choices
    assert first.message.content == text(temperature=1.5, top_k=20, seed=7) != text()
    assert second.message.content == text(temperature=1.5, top_k=20, seed=8)
    [cooler] = client.chat.completions.create(**asked, temperature=1).choices
    assert cooler.message.content == text(temperature=1, top_k=20, seed=7)


@pytest.mark.filterwarnings("ignore:deprecated")
def test_completions_take_texts_or_ids_and_several_prompts(client, generator):
    asked = {"model": "chat", "temperature": 0, "max_tokens": 5, "logprobs": 1, **ENDLESS}
    expected = [list(generator.generate(p, 5, logprobs=1, **ENDLESS)) for p in ("ab", "cde")]
    for prompt in (["ab", "cde"], [[*b"ab"], [*b"cde"]]):
        answer = checked(Completion, client.completions.create(prompt=prompt, **asked))
        for choice, tokens in zip(answer.choices, expected, strict=True):
            assert choice.logprobs.tokens == [token.text for token in tokens]
            assert choice.logprobs.token_logprobs == [token.logprob for token in tokens]
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (5, 10)
    chunks = client.completions.create(prompt="ab", stream=True, **asked)
    assert "".join(chunk.choices[0].text for chunk in chunks) == answer.choices[0].text


@pytest.mark.parametrize(("stop", "rest"), [([], "\n\ndata: [DONE]\n\nü"), ("\n", "")])
def test_a_text_cannot_end_its_own_stream(client, stop, rest):
    parts = [{"type": "text", "text": "one\n\ndata: [DONE]\n\nü"}]
    messages = [{"role": "developer", "content": "Be brief"}, {"role": "user", "content": parts}]
    chunks = list(
        client.chat.completions.create(model="echo", messages=messages, stop=stop, stream=True)
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == f"one{rest}"
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_tool_calls_come_back_parsed_and_can_be_sent_again(client):
    asked = {"model": "echo", "messages": [{"role": "user", "content": OSLO * 2}], "tools": TOOLS}
    [whole] = checked(ChatCompletion, client.chat.completions.create(**asked)).choices
    with client.chat.completions.stream(**asked, parallel_tool_calls=False) as stream:
        [streamed] = stream.get_final_completion().choices
    for choice, count in ((whole, 2), (streamed, 1)):
        calls = [call.function for call in choice.message.tool_calls]
        assert [(c.name, json.loads(c.arguments)) for c in calls] == [
            ("weather", {"city": "Oslo"})
        ] * count
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)

        result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "9°"}
        answer = client.chat.completions.create(model="echo", messages=[choice.message, result])
        assert answer.choices[0].message.content == "9°"


def test_a_response_format_and_a_required_tool_are_enforced(client):
    class Verdict(BaseModel):
        ok: bool

    asked = {"model": "chat", "messages": HELLO, "seed": 1}
    [choice] = client.chat.completions.parse(**asked, response_format=Verdict).choices
    assert isinstance(choice.message.parsed, Verdict)
    [choice] = client.chat.completions.create(**asked, tools=TOOLS, tool_choice="required").choices
    assert json.loads(choice.message.tool_calls[0].function.arguments)["city"] in ("Oslo", "Köln")
    as_json = {"response_format": {"type": "json_object"}, "max_tokens": 2}
    assert client.chat.completions.create(**asked, **as_json).choices[0].message.content[0] == "{"


def test_embeddings_are_the_embedders_in_both_encodings(client, folder):
    texts = ["hello", "", "Grüße 你好"]
    with onnxkiln.Embedder(folder / "embed", target="native") as embedder:
        expected, short = embedder.embed(texts), embedder.embed(texts[0], dimensions=2)
    tokens = sum(len(text.encode()) + 2 for text in texts)
    for encoding in ({}, {"encoding_format": "float"}):  # The client's default is base64.
        answer = client.embeddings.create(model="embed", input=texts, **encoding)
        answer = checked(CreateEmbeddingResponse, answer)
        assert np.array_equal(np.float32([each.embedding for each in answer.data]), expected)
        assert answer.usage.prompt_tokens == tokens
    asked = {"input": texts[0], "dimensions": 2, "encoding_format": "base64"}
    [one] = client.embeddings.create(model="embed", **asked).data
    assert base64.b64decode(one.embedding) == short.tobytes()


def test_the_servers_pooling_is_for_the_folders_that_name_none(client):
    tokens = token_vectors("hello")
    mean = tokens.mean(0)
    for model, expected in {"plain": tokens[0], "embed": mean / np.linalg.norm(mean)}.items():
        [found] = client.embeddings.create(model=model, input="hello").data
        np.testing.assert_allclose(found.embedding, expected, atol=1e-5)


def test_rerank_gives_the_best_documents_first(server, folder):
    documents = ["a b", "something else", "zzz", "Oslo"]
    with onnxkiln.Reranker(folder / "rerank", target="native") as reranker:
        scores = reranker.score("where", documents)
    asked = {"model": "rerank", "query": "where", "top_n": 3, "return_documents": True}
    status, answer = server.ask(
        "/v1/rerank", asked | {"documents": [{"text": "a b"}, *documents[1:]]}
    )
    assert status == 200
    assert answer["usage"]["total_tokens"] == sum(len(f"where{text}") + 3 for text in documents)
    assert [
        (each["index"], np.float32(each["relevance_score"]), each["document"]["text"])
        for each in answer["results"]
    ] == [(at, scores[at], documents[at]) for at in np.argsort(-scores, kind="stable")[:3]]


def test_a_recording_is_transcribed_in_every_format(client, tmp_path):
    write_wav(path := tmp_path / "speech.wav", beeps(35))

    def transcribe(**asked):
        return client.audio.transcriptions.create(model="whisper", file=path, **asked)

    assert checked(Transcription, transcribe()).text == "hihi"
    assert transcribe(response_format="text") == "hihi\n"
    assert transcribe(response_format="srt").startswith("1\n00:00:00,000 --> 00:00:02,000\nhi\n")
    assert transcribe(response_format="vtt").startswith("WEBVTT\n\n00:00:00.000 --> ")
    verbose = transcribe(response_format="verbose_json", timestamp_granularities=["segment"])
    verbose = checked(TranscriptionVerbose, verbose)
    assert (verbose.language, verbose.duration) == ("de", 35)
    assert [(each.start, each.end) for each in verbose.segments] == [(0, 2), (30, 32)]
    *deltas, done = transcribe(stream=True, language="en", temperature=0)
    assert ([each.delta for each in deltas], done.text) == (["hi", "hi"], "hihi")

    for field, value in {"timestamp_granularities": ["word"], "temperature": 0.5}.items():
        with pytest.raises(openai.BadRequestError, match=field):
            transcribe(**{field: value})
    write_wav(path, beeps(41))
    with pytest.raises(openai.BadRequestError, match="40"):
        transcribe()
    path.write_text("no audio")
    with pytest.raises(openai.BadRequestError):
        transcribe()


@pytest.mark.parametrize(
    ("path", "fields", "param", "cause"),
    [
        ("chat/completions", {"reasoning_effort": "low"}, "reasoning_effort", "does not support"),
        ("chat/completions", {"modalities": ["audio"]}, "modalities", "'text'"),
        ("chat/completions", {"temperature": "hot"}, "temperature", "number"),
        ("chat/completions", {"temperature": 3}, "temperature", "2"),
        ("chat/completions", {"top_logprobs": 3}, "top_logprobs", '"logprobs"'),
        ("chat/completions", {"messages": None}, "messages", "missing"),
        (
            "chat/completions",
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
            "messages",
            '"messages.0.content.0.type"',
        ),
        (
            "chat/completions",
            {"messages": [{"role": "user", "content": "a" * 600_000}] * 2},
            "messages",
            "limit of 1,000,000",
        ),
        (
            "chat/completions",
            {"messages": [{"role": "user", "content": "a" * 9000}]},
            None,
            "context",
        ),
        ("chat/completions", {"tools": [{"text": "a" * 300_000}]}, "tools", "limit of 262,144"),
        ("chat/completions", {"tool_choice": "required"}, None, "no tools"),
        ("chat/completions", {"model": "embed"}, "model", "/v1/embeddings"),
        ("completions", {"echo": True}, "echo", "False"),
        ("completions", {"prompt": ["a"] * 33}, "prompt", "limit of 32"),
        ("embeddings", {"input": [[1, 2]]}, "input", "string"),
        ("embeddings", {"input": ["a"] * 2049}, "input", "2048"),
        ("embeddings", {"input": "a" * 1_000_001}, "input", "1000000"),
        ("embeddings", {"input": "half \ud83d"}, None, "surrogate"),
        ("audio/transcriptions", {}, None, "multipart/form-data"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_refusal_names_its_field_in_openais_form(server, path, fields, param, cause):
    usual = {
        "chat/completions": {"model": "chat", "messages": HELLO, "stream": True},
        "completions": {"model": "chat", "prompt": "a"},
        "embeddings": {"model": "embed"},
    }
    status, body = server.ask(f"/v1/{path}", usual.get(path, {}) | fields)
    error = ErrorObject.model_validate(body["error"], strict=True)
    assert (status, error.type, error.param) == (400, "invalid_request_error", param)
    assert cause in error.message


def test_every_field_of_the_client_is_served_or_refused_by_name(server):
    known = completion_create_params.CompletionCreateParamsStreaming.__annotations__
    lacking = known.keys() - requests.ChatRequest.model_fields.keys()
    assert {"audio", "functions", "web_search_options"} <= lacking
    asked = {"model": "echo", "messages": HELLO}
    for field in lacking:
        assert (
            server.ask("/v1/chat/completions", asked | {field: "x"})[1]["error"]["param"] == field
        )
    assert server.ask("/v1/chat/completions", asked | dict.fromkeys(known.keys() - asked))[0] == 200


def test_unknown_models_and_paths_and_large_bodies_have_their_statuses(client, server):
    with pytest.raises(openai.NotFoundError, match='"chat"') as caught:
        client.chat.completions.create(model="gpt", messages=HELLO)
    assert caught.value.code == "model_not_found"
    status, body = server.ask("/v1/responses", {})
    assert (status, body["error"]["type"]) == (404, "invalid_request_error")
    assert "has /v1/chat/completions" in body["error"]["message"]
    assert "/v1/embeddings" in server.ask("/embeddings", {})[1]["error"]
    too_long = {"content-length": str(requests.MOST_JSON_BYTES + 1)}
    assert server.ask("/v1/embeddings", b"", too_long)[0] == 413


def test_clients_at_once_get_what_each_gets_alone(client):
    def text(seed):
        asked = {"messages": HELLO, "max_tokens": 8, "seed": seed, **ENDLESS}
        return client.chat.completions.create(model="chat", **asked).choices[0].message.content

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(text, range(8))) == list(map(text, range(8)))


def test_one_folder_keeps_its_tensors_takes_a_name_and_is_reloaded(folder, tmp_path):
    own = shutil.copytree(folder / "rerank", tmp_path / "own")
    asked = {"model": "owner/name", "query": "a", "documents": ["b"]}
    with serving(own, *NATIVE, "--name", "owner/name", "--token", "sesame", "--preload") as server:
        key = {"authorization": "Bearer sesame"}

        def score():
            return server.ask("/v1/rerank", asked, key)[1]["results"][0]["relevance_score"]

        eventually(lambda: server.ask("/v2/health/ready")[0] == 200)
        with client_of(server, "wrong") as client, pytest.raises(openai.AuthenticationError):
            client.models.list()
        assert server.ask("/v1/rerank", asked)[1]["error"]["code"] == "invalid_api_key"
        with client_of(server, "sesame") as client:
            assert client.models.retrieve("owner/name").id == "owner/name"
        index = server.ask("/v2/repository/index", {}, key)[1]
        assert [(each["name"], each["state"]) for each in index] == [
            ("model", "READY"),
            ("owner/name", "READY"),
        ]

        before = score()
        settings = {"activation_fn": "torch.nn.Identity"}
        (own / "config_sentence_transformers.json").write_text(json.dumps(settings))
        logit = eventually(lambda: [after] if (after := score()) != before else None)[0]
        assert 1 / (1 + np.exp(-logit)) == pytest.approx(before, abs=1e-6)


def test_a_folder_that_serves_only_tensors_becomes_ready(tmp_path):
    embedding_folder(tmp_path, {"modules.json": None, "model.onnx": encoder()})
    with serving(tmp_path, *NATIVE, "--preload", "--name", "m") as server:
        eventually(lambda: server.ask("/v2/health/ready")[0] == 200)
        status, body = server.ask("/v1/embeddings", {"model": "m", "input": "a"})
        assert (status, "--pooling" in body["error"]["message"]) == (400, True)


@pytest.mark.slow
def test_a_client_that_leaves_frees_its_turn_and_a_full_queue_refuses(tmp_path):
    own, endless = endless_folder(tmp_path / "chat"), {"model": "chat", "messages": HELLO}
    flags = "--max-batch", 1, "--max-queue", 1, "--shutdown-timeout", 1
    with serving(own, *NATIVE, *flags) as server, client_of(server) as client:
        running = client.chat.completions.create(**endless, stream=True)
        next(running)
        with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as waiting:
            waiting.request("POST", "/v1/chat/completions", json.dumps(endless))
            depth = b'onnxkiln_queue_depth{model="chat",version="1"} 1.0'
            eventually(lambda: depth in server.ask("/metrics")[1])
            assert server.ask("/v1/chat/completions", endless)[0] == 503
            running.close()
            eventually(lambda: counted(server, "chat", 499) == 1)
        eventually(lambda: counted(server, "chat", 499) == 2)
        assert client.chat.completions.create(model="chat", messages=HELLO, max_tokens=1).choices
        assert counted(server, "chat", 200) == 1

        with client.chat.completions.create(**endless, stream=True) as running:
            next(running)
            server.process.send_signal(signal.SIGTERM)
            assert server.process.wait(120) == 0


@pytest.mark.slow
def test_a_stream_that_passes_the_timeout_ends_with_an_error(tmp_path):
    own, endless = endless_folder(tmp_path / "chat"), {"model": "chat", "messages": HELLO}
    with serving(own, *NATIVE, "--request-timeout", 1) as server, client_of(server) as client:
        with pytest.raises(openai.APIError, match="longer than the limit of 1 s"):
            list(client.chat.completions.create(**endless, stream=True))
        assert server.ask("/v1/chat/completions", endless)[0] == 504
        assert counted(server, "chat", 504) == 2
