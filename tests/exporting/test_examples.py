"""The programs in examples/export build, and print the embedding that Python computes."""

import os
import shutil
import subprocess

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from tests.support.exports import compile_c, run
from tests.support.models import minilm_path, ort_answer
from tests.support.wine import ROOT, TOOLS

pytestmark = pytest.mark.system

EXAMPLES = ROOT / "examples/export"
LANGUAGES = TOOLS / "languages"
JNA = "/usr/share/java/jna.jar"
ASCII = (
    "Kilns harden embeddings, mostly! a_b $5^2 [SEP] [sep]x[MASK]\tco\x01nt\x0brol\x7f\r\n"
    f"{'ab' * 50} {'ab' * 51}"
)
UNICODE = (
    "Café cafe\u0301 NAÏVE İstanbul Straße ΟΔΟΣ Привет 東京タワーは高い 한국어 हिन्दी مَرْحَبًا "
    "\u201cquoted\u201d\u2014dash\u2026 ¿qué? a\xa0b\u3000c\u2028d\x85e soft\xadhy\u200bphen "
    "€5 ½ ﬁn \uff21 word\U0001f600s a\U00020000b \uf900 x\U00010100y z\U000e0041z \U00010400"
)
UTF8 = os.environ | {"LC_ALL": "C.UTF-8"}


@pytest.fixture(scope="module")
def tokenizer():
    if not (LANGUAGES / "complete").exists():
        pytest.skip("run .ci/export-setup first")
    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    tokenizer.padding = tokenizer.truncation = None
    return tokenizer.compile()


@pytest.fixture(scope="module")
def check(tokenizer):
    def check(text, *command, **options):
        ids = np.array([tokenizer.encode(text).ids])
        inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        mean = ort_answer(minilm_path(), inputs)["last_hidden_state"][0].mean(axis=0)
        printed = np.array(run(*command, encoding="utf-8", **options).split(), float)
        np.testing.assert_allclose(printed, mean / np.linalg.norm(mean), atol=1e-5)

    return check


def refusal(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert (done.returncode, done.stdout) == (1, "")
    return done.stderr


def test_c(check, tokenizer, minilm, tmp_path):
    embed = compile_c(EXAMPLES / "c/embed.c", tmp_path / "embed", minilm), minilm.library.parent
    check(ASCII, *embed, ASCII)
    check(UNICODE, *embed, "--ids", *tokenizer.encode(UNICODE).ids)
    assert "only ASCII" in refusal(*embed, "café")
    assert "512 tokens" in refusal(*embed, "a " * 511)


def test_java(check, minilm, tmp_path):
    run("javac", "--release", "17", "-cp", JNA, "-d", tmp_path, *EXAMPLES.glob("java/*.java"))
    embed = "java", "-cp", f"{JNA}:{tmp_path}", "Embed", minilm.library.parent
    plain = os.environ | {"LC_ALL": "C"}
    check(ASCII + UNICODE, *embed, ASCII + UNICODE, env=UTF8)
    check(UNICODE, *embed, input=UNICODE, env=plain)
    assert "could not be decoded" in refusal(*embed, "café", env=plain)


def test_csharp(check, minilm, tmp_path):
    project = shutil.copytree(EXAMPLES / "csharp", tmp_path / "csharp")
    settings = UTF8 | {
        "DOTNET_CLI_TELEMETRY_OPTOUT": "1",
        "DOTNET_CLI_WORKLOAD_UPDATE_NOTIFY_DISABLE": "1",
        "DOTNET_GENERATE_ASPNET_CERTIFICATE": "false",
        "LD_LIBRARY_PATH": str(LANGUAGES / "lib"),  # For ICU.
        "DOTNET_CLI_HOME": str(tmp_path),
    }
    dotnet = LANGUAGES / "lib/dotnet/dotnet"
    # The project needs no packages, so its only source of them is an empty folder.
    offline = "--source", tmp_path, "--disable-build-servers", "-p:NuGetAudit=false"
    run(dotnet, "build", project, "-o", tmp_path / "out", *offline, env=settings)
    embed = dotnet, tmp_path / "out/Embed.dll", minilm.library.parent
    check(ASCII + UNICODE, *embed, ASCII + UNICODE, env=settings)
    check(UNICODE, *embed, input=UNICODE, env=settings | {"LC_ALL": "de_DE.ISO-8859-1"})
    assert "could not be decoded" in refusal(*embed, b"caf\xe9 au lait", env=settings)
    invariant = settings | {"DOTNET_SYSTEM_GLOBALIZATION_INVARIANT": "1"}
    check(ASCII, *embed, ASCII, env=invariant)
    assert "needs ICU" in refusal(*embed, "café", env=invariant)
