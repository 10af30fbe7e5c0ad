"""Exports that several tests share, since each takes seconds."""

import importlib.util
import shutil
import warnings

import pytest
from huggingface_hub import hf_hub_download

import onnxkiln
from tests.support.exports import TINY
from tests.support.models import minilm_path


@pytest.fixture(scope="session", autouse=True)
def needs_zig():
    if importlib.util.find_spec("ziglang") is None:
        pytest.skip("run .ci/export-setup first")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return onnxkiln.export(TINY, tmp_path_factory.mktemp("tiny"), "tiny")


@pytest.fixture(scope="session")
def minilm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("minilm")
    shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", "vocab.txt"), folder)
    return onnxkiln.export(minilm_path(), folder, "minilm")


@pytest.fixture
def export_for(tmp_path):
    """Export the tiny model for a machine that this one is not."""

    def export(system, cpu):
        with warnings.catch_warnings(action="ignore"):
            made = onnxkiln.export(TINY, tmp_path, "tiny", system, cpu=cpu)
        assert made.check.status == "passed" and "library itself was not" in made.check.reason
        return made

    return export
