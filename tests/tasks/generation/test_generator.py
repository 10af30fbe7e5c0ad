"""`Generator` and `onnxkiln generate`, on tiny models in each layout of a folder."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import onnxkiln
from onnxkiln import Cancelled, Generator, InputError, KilnError, ModelError
from onnxkiln.cli.app import status_of
from onnxkiln.tasks.generation import steps
from tests.support import decoders
from tests.support.decoders import CONTEXT, END, START, export_folder, greedy
from tests.support.models import build
from tests.support.sessions import TARGETS

PROMPT = [40, 3, 200, 17, 5]
EXPECTED = greedy(PROMPT, 12)
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"


def ids(generator, *arguments, stop=(), **options):
    return [token.id for token in generator.generate(*arguments, stop=stop, **options)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tokenizer = {"chat_template": TEMPLATE, "eos_token": {"content": "<end>"}}
    files = {"model.onnx": decoders.decoder(), "tokenizer_config.json": tokenizer}
    return export_folder(tmp_path_factory.mktemp("export"), files)


@pytest.fixture(scope="module", params=TARGETS)
def generator(request, folder):
    with Generator(folder, target=request.param) as generator:
        assert generator.target == generator.report.target == request.param
        yield generator


def test_greedy_tokens_are_those_of_onnx_runtime(generator):
    assert ids(generator, PROMPT, 12) == EXPECTED
    assert ids(generator, PROMPT, 0) == []
    for batch_of_one in ([PROMPT], np.array([PROMPT])):
        assert ids(generator, batch_of_one, 12, stop=np.array(EXPECTED[1])) == EXPECTED[:1]


def test_a_long_prompt_runs_in_chunks_and_ends_at_the_context_limit(generator):
    prompt = (PROMPT * CONTEXT)[: CONTEXT - 3]
    assert ids(generator, prompt) == greedy(prompt, 3)
    with pytest.raises(InputError, match="leaves no room in the model's context of 600"):
        generator.generate(prompt + PROMPT)


def test_strings_and_messages_go_through_the_tokenizer_and_the_template(generator):
    chat = [{"role": "user", "content": "hé"}]
    for prompt, encoded in (("hé", "hé".encode()), (chat, [*"user: hé".encode(), END])):
        tokens = list(generator.generate(prompt, 9, stop=()))
        expected = greedy(encoded, 9)
        assert [token.id for token in tokens] == expected
        text = bytes(token for token in expected if token < END).decode(errors="replace")
        assert "".join(token.text for token in tokens) == text.rstrip("\ufffd")


def test_it_stops_before_a_token_a_string_or_the_end_token(generator, tmp_path):
    assert ids(generator, PROMPT, 12, stop=[EXPECTED[4]]) == EXPECTED[: EXPECTED.index(EXPECTED[4])]
    text = "".join(token.text for token in generator.generate(PROMPT, 30))
    wanted = re.findall("[^\ufffd]", text)[-1]
    stopped = "".join(token.text for token in generator.generate(PROMPT, 30, stop=wanted))
    assert stopped == text[: text.index(wanted)]
    files = {
        "model.onnx": decoders.decoder(),
        "generation_config.json": {"eos_token_id": EXPECTED[2:]},
    }
    with Generator(export_folder(tmp_path, files), target=generator.target) as ending:
        assert ids(ending, PROMPT, stop=None) == [t for t in EXPECTED[:2] if t not in EXPECTED[2:]]


def test_threads_share_steps_and_keep_their_own_tokens(generator, monkeypatch):
    calls = [(PROMPT * (1 + 20 * n), 10 + 3 * n, 1.0, 40, 0.9, n) for n in range(5)]
    alone = [ids(generator, *call) for call in calls]
    assert alone[0] != ids(generator, *calls[0][:-1], 99)
    sizes, step, started = [], steps.step_together, threading.Barrier(len(calls))
    monkeypatch.setattr(steps, "step_together", lambda s: sizes.append(len(s)) or step(s))

    def together(call):
        tokens = generator.generate(*call, stop=())
        first = next(tokens)
        started.wait()
        return [token.id for token in (first, *tokens)]

    with ThreadPoolExecutor(len(calls)) as pool:
        assert list(pool.map(together, calls)) == alone
    assert max(sizes) > 1


def test_a_call_that_is_cancelled_or_dropped_leaves_alone(generator):
    cancel = threading.Event()
    kept, dropped, cancelled = (
        generator.generate(PROMPT, 12, stop=(), cancel=event) for event in (None, None, cancel)
    )
    first = [next(each).id for each in (kept, dropped, cancelled)]
    dropped.close()
    cancel.set()
    assert [first[0], *(token.id for token in kept)] == EXPECTED
    with pytest.raises(Cancelled):
        next(cancelled)
    with pytest.raises(Cancelled, match="timeout"):
        ids(generator, PROMPT, timeout=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompt": []}, "empty"),
        ({"prompt": [1, -1]}, "token id -1, outside 0 to 258"),
        ({"prompt": [1.5]}, "must be a string, a list of token ids"),
        ({"prompt": [{"text": "a"}]}, 'needs a "role"'),
        ({"max_new_tokens": -1}, "max_new_tokens"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_k": 0}, "top_k"),
        ({"top_p": 0}, "top_p"),
        ({"seed": "a"}, "seed"),
        ({"stop": [""]}, "stop"),
        ({"stop": b"."}, "stop"),
        ({"inputs": {}}, "has none"),
    ],
)
def test_wrong_arguments_are_refused_at_the_call(generator, arguments, message):
    with pytest.raises(InputError, match=message):
        generator.generate(**{"prompt": PROMPT} | arguments)


LAYOUTS = {
    "separate": lambda: {
        "decoder_model.onnx": decoders.decoder_without_past(presents=True),
        "decoder_with_past_model.onnx": decoders.decoder(),
    },
    "transformers.js": lambda: {"onnx/model_q4.onnx": decoders.decoder(), "onnx/x.onnx": "other"},
    "genai": lambda: {
        "config.json": None,
        "genai_config.json": {"model": {"decoder": {"filename": "b.onnx"}, "eos_token_id": 256}},
        "a.onnx": "other",
        "b.onnx": decoders.decoder(),
    },
    "no past": lambda: {"mine.onnx": decoders.decoder_without_past()},
}


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_of_decoders(layout, tmp_path):
    with Generator(export_folder(tmp_path, LAYOUTS[layout]()), target="ort") as generator:
        assert ids(generator, PROMPT, 12) == EXPECTED
        assert generator.end_tokens == (256,)


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "target"), [("merged", "native"), ("separate", "ort")])
def test_an_encoder_takes_the_prompt_or_the_inputs(layout, target, tmp_path):
    files = {"onnx/encoder_model.onnx": decoders.encoder()}
    if layout == "merged":
        files["onnx/decoder_model_merged_q4.onnx"] = decoders.merged_decoder()
    else:
        files["onnx/decoder_with_past_model.onnx"] = decoders.decoder_after_encoder()
        files["onnx/decoder_model.onnx"] = decoders.decoder_without_past(True, True)
    export_folder(tmp_path, files)
    with Generator(tmp_path / list(files)[-1], target=target) as generator:
        assert ids(generator, PROMPT, 8) == greedy([START], 8, PROMPT)
        given = {"input_ids": [PROMPT[:2]]}
        assert ids(generator, [7], 8, inputs=given) == greedy([START, 7], 8, PROMPT[:2])
        with pytest.raises(InputError, match="holds 2 sequences"):
            generator.generate(None, inputs={"input_ids": [PROMPT, PROMPT]})


def test_a_kiln_file_and_a_downloaded_repository(tmp_path, monkeypatch):
    repository = tmp_path / "models--owner--repo"
    snapshot = export_folder(repository / "snapshots/c0", {"onnx/model.onnx": decoders.decoder()})
    names = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*.*")]
    export_folder(repository, {"refs/main": "c0"})
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    listings = [names]  # The second start must not ask again.
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda *_, **__: listings.pop())
    onnxkiln.prepare(snapshot / "onnx/model.onnx", snapshot / "mine.kiln", target="native")
    for model in ("hf://owner/repo", "hf://owner/repo/onnx/", snapshot / "mine.kiln"):
        with Generator(model, target="native") as generator:
            assert ids(generator, PROMPT, 12, stop=None) == EXPECTED[: EXPECTED.index(END)]
    with pytest.raises(KilnError, match="closed"):
        generator.generate(PROMPT)


def test_each_commit_of_a_repository_has_its_own_list_of_files(tmp_path, monkeypatch):
    repository = tmp_path / "models--owner--repo"
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(
        "huggingface_hub.list_repo_files",
        lambda _, repo_type, revision: [f.name for f in repository.glob(f"*/{revision}/*")],
    )
    for commit, config, ends in (("a", None, (END,)), ("b", {"eos_token_id": [1, 7]}, (1, 7))):
        files = {"model.onnx": decoders.decoder(), "generation_config.json": config}
        export_folder(repository / "snapshots" / (commit * 40), files)
        export_folder(repository, {"refs/main": commit * 40})
        with Generator("hf://owner/repo", target="ort") as generator:
            assert generator.end_tokens == ends


UNKNOWN = """(int64[B,N] input_ids, float[B,N] mood) => (float[B,N] logits) {
    numbers = Cast<to = 1>(input_ids)
    logits = Add(numbers, mood)
}"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("files", "message"),
    [
        (dict, "holds no decoder"),
        (lambda: {"a.onnx": "", "b.onnx": ""}, "Name the one to use"),
        (lambda: {"model.onnx": "", "config.json": "{"}, "config.json is not valid JSON"),
        (lambda: {"model.onnx": build(UNKNOWN)}, 'cannot tell what to feed to "mood"'),
        (lambda: {"model.onnx": decoders.encoder()}, "gives no logits"),
        (lambda: {"model.onnx": decoders.decoder_after_encoder()}, "no model beside it"),
        (lambda: {"model.onnx": decoders.decoder(), "tokenizer.json": None}, "no tokenizer.json"),
        (lambda: {"model.onnx": decoders.decoder()}, "no chat template"),
        (
            lambda: {
                "model.onnx": decoders.decoder(),
                "chat_template.jinja": "{{ messages.__class__.__mro__ }}",
            },
            "unsafe",
        ),
    ],
)
def test_what_a_folder_lacks_is_named(files, message, tmp_path):
    export_folder(tmp_path, files())
    with pytest.raises(ModelError, match=message), Generator(tmp_path, target="ort") as generator:
        generator.generate([{"role": "user", "content": "a"}])


@pytest.mark.slow
def test_the_command_reads_a_file_for_the_input_that_it_is_named_for(tmp_path, capsys):
    files = {
        "encoder_model.onnx": decoders.encoder(),
        "decoder_model_merged.onnx": decoders.merged_decoder(),
    }
    np.save(source := export_folder(tmp_path, files) / "input_ids.npy", [PROMPT])
    flags = ["--max-new-tokens=2", "--target=ort", "--json"]
    assert status_of(["generate", str(tmp_path), "-i", str(source), *flags]) == 0
    assert json.loads(capsys.readouterr().out)["ids"] == greedy([START], 2, PROMPT)
    assert status_of(["generate", str(tmp_path), "-i", str(source), *flags]) == 0
    assert "Preparing" not in capsys.readouterr().err


def test_the_command_prints_the_text(folder, capsys):
    expected = greedy([*b"user: hi", END], 6)
    arguments = ["generate", str(folder), "hi", "--chat", "--max-new-tokens=6", "--target=ort"]
    assert status_of([*arguments, "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["ids"] == expected
    assert status_of(arguments) == 0
    assert capsys.readouterr().out == printed["text"] + "\n"
    assert status_of(["generate", str(folder), "--json"]) == 2
