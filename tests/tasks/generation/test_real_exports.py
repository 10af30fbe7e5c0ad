"""What optimum and onnxruntime-genai export for real architectures, and the examples."""

import itertools
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.decoders import export_folder as real_export
from benchmarks.suite import LIBRARIES_PYTHON, export_python
from onnxkiln import Generator
from tests.support import decoders

pytestmark = [
    pytest.mark.system,
    pytest.mark.skipif(not LIBRARIES_PYTHON.exists(), reason="run .ci/libraries-setup"),
]

EXAMPLES = Path(__file__).parents[3] / "examples"
EXPORT = Path(__file__).with_name("export_architectures.py")
WINDOWED = ("mistral", "gemma2", "gemma3", "gpt_oss")


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def generates_what_transformers_does(folder, target="native"):
    arguments, expected = json.loads((folder / "expected.json").read_text())
    assert len(set(expected)) > 1
    with Generator(folder, target=target) as generator:
        tokens = generator.generate(**arguments, max_new_tokens=len(expected), stop=())
        assert [token.id for token in tokens] == expected, (folder.name, target)
        assert generator.report.check.status == "passed", (folder.name, target)
        if target == "native":
            rewrites = [rewrite.name for rewrite in generator.report.rewrites]
            assert "append_in_place" in rewrites, folder.name
            assert ("sliding_window" in rewrites) == (folder.name in WINDOWED), folder.name


def test_optimums_exports(tmp_path):
    """Sliding windows are masks, and experts and attention sinks are spelled out."""
    names = ("llama", "llama_float16", *WINDOWED, "qwen3_moe", "gpt2", "t5", "whisper")
    output_of(LIBRARIES_PYTHON, "-P", EXPORT, tmp_path, "optimum", *names)
    for name in names:
        generates_what_transformers_does(tmp_path / name)


def test_onnxruntime_genais_exports(tmp_path):
    """Gemma has a sliding window, LFM2 a convolution's state, and Phi-3 two rotary tables."""
    names = ("gemma2", "lfm2", "qwen3", "phi3")
    output_of(export_python("onnxruntime-genai"), "-P", EXPORT, tmp_path, "genai", *names)
    for name, target in itertools.product(names, ("native", "ort")):
        generates_what_transformers_does(tmp_path / name, target)


def test_experts_hybrids_and_float16_from_onnxruntime_genai(tmp_path):
    names = ("gpt_oss", "lfm2_moe_int4", "qwen3_5", "qwen3_5_moe", "qwen3_float16")
    output_of(export_python("onnxruntime-genai"), "-P", EXPORT, tmp_path, "genai", *names)
    for name in names:
        generates_what_transformers_does(tmp_path / name)


def test_whisper_transcribes_a_spoken_sentence(tmp_path):
    recording = tmp_path / "speech.wav"
    output_of("espeak-ng", "-w", recording, "The quick brown fox jumps over the lazy dog.")
    folder = real_export("whisper-optimum")
    heard = output_of(sys.executable, EXAMPLES / "transcribe.py", folder, recording)
    assert re.fullmatch(r" The quick brown fox \w+ over the lazy dog\.\n", heard)


def test_the_chat_answers_every_line_and_outlasts_its_context(tmp_path):
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    files = {"model.onnx": decoders.decoder(), "chat_template.jinja": template}
    folder = decoders.export_folder(tmp_path, files)
    lines = f"{'long ' * 70}\n" * 3
    assert output_of(sys.executable, EXAMPLES / "chat.py", folder, input=lines).count("> ") >= 4
