"""What a model is for, as its configs tell, and the command that exports such a model to ONNX."""

import shlex
from collections.abc import Callable
from enum import StrEnum
from pathlib import PurePath

from onnxkiln.tasks.settings import Settings


class Purpose(StrEnum):
    GENERATE = "generate"
    EMBED = "embed"
    RERANK = "rerank"
    TRANSCRIBE = "transcribe"


_GENERATING = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_OPTIMUM_TASKS = {
    Purpose.GENERATE: "text-generation-with-past",
    Purpose.EMBED: "feature-extraction",
    Purpose.RERANK: "text-classification",
    Purpose.TRANSCRIBE: "automatic-speech-recognition-with-past",
}


def _is_whisper(settings: Settings) -> bool:
    kinds = settings.read("model_type", str, None), settings.read("type", str, None)
    keys = ("lang_to_id", "task_to_id", "no_timestamps_token_id")
    return "whisper" in kinds or any(settings.read(key, bool, False) for key in keys)


def purpose_of(settings: Settings, has: Callable[[str], bool]) -> Purpose | None:
    """`has` says whether the folder has a file. None if the model is for something else."""
    architecture = " ".join(map(str, settings.read("architectures", list, [])))
    if _is_whisper(settings):
        return Purpose.TRANSCRIBE
    if not has("tokenizer.json"):
        return None
    if architecture.endswith("ForSequenceClassification"):
        return Purpose.RERANK if len(settings.read("id2label", dict, {})) == 1 else None
    if has("modules.json"):
        return Purpose.EMBED
    chats = has("chat_template.jinja") or has("generation_config.json") or has("genai_config.json")
    if architecture.endswith(_GENERATING) or chats:
        return Purpose.GENERATE
    if architecture.endswith(("Model", "ForMaskedLM")):
        return Purpose.EMBED
    return Purpose.GENERATE if not architecture and settings.read("eos_token_id", str, "") else None


def export_advice(
    source: str, purpose: Purpose, settings: Settings, has: Callable[[str], bool]
) -> str:
    """The commands that export `source`, a repository or a folder, to a new folder."""
    folder = f"{PurePath(source).name}-onnx"
    if purpose is Purpose.EMBED and has("modules.json"):
        # optimum's own command would leave out the prompts and the settings for pooling.
        packages = "sentence-transformers[onnx]"
        program = (
            "import sys, sentence_transformers as st; "
            'st.SentenceTransformer(sys.argv[1], backend="onnx").save(sys.argv[2])'
        )
        command = ["python", "-c", program, source, folder]
    else:
        task = _OPTIMUM_TASKS[purpose]
        if purpose is Purpose.GENERATE and settings.read("is_encoder_decoder", bool, False):
            task = "text2text-generation-with-past"
        packages = "optimum-onnx[onnxruntime]"
        command = ["optimum-cli", "export", "onnx", "--model", source, "--task", task, folder]
    lines = (shlex.join(["pip", "install", packages]), shlex.join(command))
    return f"Export it to {shlex.quote(folder)}, and use that folder:\n  " + "\n  ".join(lines)
