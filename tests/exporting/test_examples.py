"""The programs in examples/export build, and print the embedding that Python computes."""

import os
import shutil

import numpy as np
import pytest

from tests.support.exports import compile_c, run
from tests.support.models import minilm_path, ort_answer
from tests.support.wine import ROOT, TOOLS

pytestmark = pytest.mark.system

EXAMPLES = ROOT / "examples/export"
LANGUAGES = TOOLS / "languages"
SENTENCE = "Kilns harden embeddings, mostly!"
PIECES = "[CLS] ki ##ln ##s harden em ##bed ##ding ##s , mostly ! [SEP]"


@pytest.fixture(scope="module")
def check(minilm):
    if not (LANGUAGES / "complete").exists():
        pytest.skip("run .ci/export-setup first")
    folder = minilm.library.parent
    vocabulary = (folder / "vocab.txt").read_text().split("\n")
    ids = np.array([[vocabulary.index(piece) for piece in PIECES.split()]])
    inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    mean = ort_answer(minilm_path(), inputs)["last_hidden_state"][0].mean(axis=0)

    def check(*command, **options):
        printed = np.array(run(*command, folder, SENTENCE, **options).split(), float)
        np.testing.assert_allclose(printed, mean / np.linalg.norm(mean), atol=1e-5)

    return check


def test_c(check, minilm, tmp_path):
    check(compile_c(EXAMPLES / "c/embed.c", tmp_path / "embed", minilm))


def test_java(check):
    check(
        LANGUAGES / "bin/java", "--enable-native-access=ALL-UNNAMED", EXAMPLES / "java/Embed.java"
    )


def test_csharp(check, tmp_path):
    project = shutil.copytree(EXAMPLES / "csharp", tmp_path / "csharp")
    settings = os.environ | {
        "DOTNET_CLI_TELEMETRY_OPTOUT": "1",
        "DOTNET_CLI_WORKLOAD_UPDATE_NOTIFY_DISABLE": "1",
        "DOTNET_GENERATE_ASPNET_CERTIFICATE": "false",
        "DOTNET_SYSTEM_GLOBALIZATION_INVARIANT": "1",
        "DOTNET_CLI_HOME": str(tmp_path),
    }
    dotnet = LANGUAGES / "lib/dotnet/dotnet"
    # The project needs no packages, so its only source of them is an empty folder.
    offline = "--source", tmp_path, "--disable-build-servers", "-p:NuGetAudit=false"
    run(dotnet, "build", project, "-o", tmp_path / "out", *offline, env=settings)
    check(dotnet, tmp_path / "out/Embed.dll", env=settings)
