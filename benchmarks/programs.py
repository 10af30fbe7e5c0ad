"""Small programs that reach ONNX Runtime only through a library, and know nothing of onnxkiln.

Each function sets its library up, and returns the call that a user waits for. They need the
environment that `.ci/libraries-setup` makes. Models come from the hub or from the libraries' own
wheels, and are named so that no library downloads from anywhere else.
"""

import random
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.suite import FOLDER

Program = Callable[[], dict[str, object]]

WORDS = (
    "the kiln fires clay at a steady heat until every pot is hard and ready for the market while "
    "potters mix glaze from ash and stone and talk about rain roads prices children and supper"
)
MINILM_FILES = (
    "config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.txt",
    "onnx/model.onnx",
)


class Library(NamedTuple):
    title: str
    pads: bool = False  # It sends padded batches, and never reads the outputs at the padding.


# By the names of the functions below.
LIBRARIES = {
    "sentence_transformers": Library("sentence-transformers, 32 sentences", pads=True),
    "optimum_features": Library("optimum, features of 32 sentences", pads=True),
    "optimum_generate": Library("optimum, 32 tokens from DistilGPT2"),
    "fastembed": Library("fastembed, 32 sentences", pads=True),
    "chroma": Library("Chroma's default embedding, 8 sentences", pads=True),
    "rapidocr": Library("RapidOCR, a page of 6 lines"),
    "piper": Library("Piper, one sentence"),
    "magika": Library("Magika, 20 files"),
    "faster_whisper_vad": Library("faster-whisper's VAD, a minute"),
}


def sentences(count: int = 32) -> list[str]:
    """Each has 15 to 60 tokens."""
    pick = random.Random(0)
    return [" ".join(pick.choices(WORDS.split(), k=pick.randint(12, 48))) for _ in range(count)]


def minilm_folder() -> Path:
    """MiniLM's files side by side, in a folder called onnx as Chroma wants it."""
    from huggingface_hub import hf_hub_download

    folder = FOLDER / "minilm-folder/onnx"
    folder.mkdir(parents=True, exist_ok=True)
    for name in MINILM_FILES:
        if not (link := folder / Path(name).name).exists():
            file = hf_hub_download("Xenova/all-MiniLM-L6-v2", name)
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                Path(scratch, "link").symlink_to(file)
                Path(scratch, "link").replace(link)
    return folder


def sentence_transformers() -> Program:
    from sentence_transformers import SentenceTransformer

    model, texts = SentenceTransformer(str(minilm_folder()), backend="onnx"), sentences()
    return lambda: {"vectors": model.encode(texts)}


def optimum_features() -> Program:
    from optimum.onnxruntime import ORTModelForFeatureExtraction
    from transformers import AutoTokenizer

    model = ORTModelForFeatureExtraction.from_pretrained(minilm_folder())
    tokenizer, texts = AutoTokenizer.from_pretrained(minilm_folder()), sentences()

    def first_tokens() -> dict[str, object]:
        states = model(**tokenizer(texts, padding=True, return_tensors="pt")).last_hidden_state
        return {"vectors": states[:, 0].numpy()}

    return first_tokens


def optimum_generate() -> Program:
    from optimum.exporters.onnx import main_export
    from optimum.onnxruntime import ORTModelForCausalLM
    from transformers import AutoTokenizer

    folder = FOLDER / "distilgpt2-optimum"
    if not folder.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=FOLDER, prefix=".") as scratch:
            task, draft = "text-generation-with-past", Path(scratch, "draft")
            main_export("distilbert/distilgpt2", draft, task, do_validation=False)
            if not folder.exists():
                draft.rename(folder)
    model = ORTModelForCausalLM.from_pretrained(folder)
    prompt = AutoTokenizer.from_pretrained(folder)(WORDS, return_tensors="pt")
    settings = {"min_new_tokens": 32, "max_new_tokens": 32, "do_sample": False, "pad_token_id": 0}
    return lambda: {"tokens": model.generate(**prompt, **settings).numpy()}


def fastembed() -> Program:
    from fastembed import TextEmbedding

    name, texts = "sentence-transformers/all-MiniLM-L6-v2", sentences()
    model = TextEmbedding(name, str(FOLDER), specific_model_path=str(minilm_folder()))
    return lambda: {"vectors": np.stack(list(model.embed(texts)))}


def chroma() -> Program:
    from chromadb.utils.embedding_functions import ONNXMiniLM_L6_V2

    embed, texts = ONNXMiniLM_L6_V2(), sentences(8)
    embed.DOWNLOAD_PATH = minilm_folder().parent
    return lambda: {"vectors": np.stack(embed(texts))}


def rapidocr() -> Program:
    import cv2
    import rapidocr

    page = np.full((400, 800, 3), 255, np.uint8)
    for row, text in enumerate(sentences(6)):
        line = " ".join(text.split()[:5])
        cv2.putText(page, line, (20, 50 + 60 * row), cv2.FONT_HERSHEY_SIMPLEX, 1.1, (0, 0, 0), 2)
    models = Path(rapidocr.__file__).with_name("models")
    paths = {
        f"{part}.model_path": str(next(models.glob(f"*_{part.lower()}_*.onnx")))
        for part in ("Det", "Cls", "Rec")
    }
    reader = rapidocr.RapidOCR(params=paths | {"Global.log_level": "error"})

    def read() -> dict[str, object]:
        found = reader(page)
        return {"lines": found.txts, "boxes": found.boxes, "scores": found.scores}

    return read


def piper() -> Program:
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    files = [hf_hub_download("rhasspy/piper-voices", each) for each in (name, f"{name}.json")]
    voice = PiperVoice.load(*files)
    steady = SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0)  # The same speech at every run.
    text = "The kiln fires clay at a steady heat, until every pot is hard."
    return lambda: {"audio": [each.audio_float_array for each in voice.synthesize(text, steady)]}


def magika() -> Program:
    from magika import Magika

    detector, files = Magika(), sorted(Path(sys.base_prefix).glob("lib/python*/[a-c]*.py"))[:20]

    def identify() -> dict[str, object]:
        results = detector.identify_paths(files)
        return {
            "labels": [str(result.output.label) for result in results],
            "scores": [result.score for result in results],
        }

    return identify


def faster_whisper_vad() -> Program:
    from faster_whisper.vad import get_vad_model

    get_vad_model.cache_clear()  # The library keeps one model for the process.
    model = get_vad_model()
    time = np.arange(512 * 1875) / 16000  # A minute of a hum that wavers and pauses like a voice.
    phase = 2 * np.pi * 130 * time + 8 * np.sin(2 * np.pi * 3 * time)
    hum = sum(np.sin(n * phase) / n for n in range(1, 12)) * np.sin(2 * np.pi * 2 * time) ** 2
    audio = (0.2 * hum * (time % 4 < 2.5)).astype(np.float32)
    return lambda: {"speech": model(audio.copy())}
