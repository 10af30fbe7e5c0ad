"""What a folder's model is for, and which of its files are used."""

import shlex
from pathlib import Path

import pytest

from onnxkiln import ModelError
from onnxkiln.tasks import folder as module
from onnxkiln.tasks.folder import ModelFolder, export_files, hub_address
from onnxkiln.tasks.purpose import Purpose
from tests.support.decoders import export_folder

VARIANTS = {f"onnx/model{variant}.onnx": "" for variant in ("", "_fp16", "_q4", "_quantized")}
LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "vocab_size": 128256,
}


@pytest.mark.parametrize(
    ("config", "files", "purpose"),
    [
        ({"architectures": ["LlamaForCausalLM"]}, {}, "generate"),
        ({"architectures": ["GPT2LMHeadModel"]}, {}, "generate"),
        ({}, {"genai_config.json": {}}, "generate"),
        ({"architectures": ["Qwen3ForCausalLM"]}, {"modules.json": []}, "embed"),
        ({"architectures": ["BertModel"]}, {}, "embed"),
        ({"architectures": ["BertForSequenceClassification"], "id2label": {0: ""}}, {}, "rerank"),
        ({"architectures": ["BertForSequenceClassification"]}, {}, None),
        ({"architectures": ["BertForTokenClassification"]}, {}, None),
        ({"architectures": ["ViTModel"]}, {"tokenizer.json": None}, None),
        ({"model_type": "whisper"}, {}, "transcribe"),
    ],
)
def test_the_configs_say_what_a_model_is_for(config, files, purpose, tmp_path):
    assert ModelFolder(export_folder(tmp_path, {"config.json": config} | files)).purpose == purpose


def test_the_exact_model_is_used_unless_it_would_not_fit_in_memory(tmp_path, monkeypatch):
    folder = ModelFolder(export_folder(tmp_path, VARIANTS | {"config.json": LLAMA_8B}))
    monkeypatch.setattr(module, "total_memory", lambda: 128 << 30)
    assert Path(folder.models().decoder).name == "model.onnx"
    monkeypatch.setattr(module, "total_memory", lambda: 16 << 30)
    with pytest.warns(RuntimeWarning, match="about 31 GB"):
        assert Path(folder.models().decoder).name == "model_q4.onnx"
    assert Path(ModelFolder(tmp_path / "onnx/model.onnx").models().decoder).name == "model.onnx"
    (tmp_path / "onnx/model.onnx").unlink()
    assert Path(ModelFolder(tmp_path).model(Purpose.EMBED)).name == "model_q4.onnx"


def test_of_the_folders_for_several_devices_the_one_for_the_cpu_is_used(tmp_path):
    config = {"model": {"decoder": {"filename": "phi.onnx"}}}
    for name in ("cpu_and_mobile/int4", "cpu_and_mobile/int4-acc-level-4", "gpu/int4"):
        export_folder(tmp_path / name, {"phi.onnx": "", "genai_config.json": config})
    assert Path(ModelFolder(tmp_path).models().decoder).parent.name == "int4-acc-level-4"
    assert export_files(tmp_path) == []  # It may be a folder of models.
    (tmp_path / "config.json").write_text("{}")
    assert Path(ModelFolder(tmp_path).models().decoder) in export_files(tmp_path)


def test_an_exports_files_are_those_that_a_task_may_use(tmp_path):
    others = {"results.json": {}, "onnx/._model.onnx": "", "1_Pooling/config.json": {}}
    export_folder(tmp_path, {"onnx/model.onnx": ""} | others)
    used = {"onnx/model.onnx", "config.json", "tokenizer.json", "1_Pooling/config.json"}
    for named in ("", "onnx", "onnx/model.onnx"):
        assert {*export_files(tmp_path / named)} == {tmp_path / name for name in used}
    assert export_files(tmp_path / "1_Pooling") == export_files(tmp_path / "gone") == []


@pytest.mark.parametrize(
    ("config", "task"),
    [
        ({}, "text-generation-with-past"),
        ({"is_encoder_decoder": True}, "text2text-generation-with-past"),
        ({"model_type": "whisper"}, "automatic-speech-recognition-with-past"),
    ],
)
def test_a_folder_without_onnx_gets_its_export_command(config, task, tmp_path):
    folder = export_folder(tmp_path / "it's; mine", {"config.json": config})
    with pytest.raises(ModelError) as caught:
        ModelFolder(folder).models()
    command = shlex.split(str(caught.value).splitlines()[-1])
    assert command[3:] == ["--model", str(folder), "--task", task, "it's; mine-onnx"]


def test_a_bare_name_is_on_the_hub_unless_it_could_be_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("models").mkdir()
    for name in ("owner/repo", "owner/repo@v1/onnx/model_q4.onnx"):
        assert hub_address(name) == f"hf://{name}"
    for name in ("models/typo", "repo", "./a/b", "../a", "/a/b", "a/model.onnx", Path("a/b")):
        assert hub_address(name) is None


def test_a_web_page_of_the_hub_is_answered_with_its_address():
    with pytest.raises(ModelError, match=r"Name it as hf://me/it$"):
        ModelFolder("https://huggingface.co/me/it")
