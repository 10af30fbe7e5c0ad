"""The sections of the benchmark, in the order in which they run and are reported."""

import importlib
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.figures import ALL, Figure
from benchmarks.operator_cases import FAMILIES
from benchmarks.programs import LIBRARIES
from benchmarks.suite import MODELS, ROWS, VISION_ROWS

WHOLE = ""  # The one row of a section that is measured in one piece.


@dataclass(frozen=True)
class Section:
    """`function` is `module.name` in this package. It takes a row's key, if there are rows."""

    title: str
    function: str
    rows: Sequence[str] = (WHOLE,)
    summary: str | None = None  # Makes further figures, such as means, from those of all rows.
    # What a page of the manual shows at `<!-- table: NAME -->`. By default, everything.
    shown_columns: Sequence[str] = ()
    shown_rows: Sequence[str] = ("*",)  # Patterns for the titles.

    def measure(self, row: str, quick: bool) -> list[Figure]:
        return _call(self.function, *([] if row == WHOLE else [row]), quick)

    def summarize(self, figures: list[Figure]) -> list[Figure]:
        return _call(self.summary, figures) if self.summary else []


def _call(function: str, *arguments: object) -> list[Figure]:
    # Imported late, so that a section is not timed beside the libraries of another.
    module, name = function.split(".")
    return getattr(importlib.import_module(f"benchmarks.{module}"), name)(*arguments)


def _rows_of(*models: str) -> list[str]:
    return [key for key, row in ROWS.items() if row.model in models]


# OpenVINO cannot run Piper in bf16: it fails at a Range node.
BF16_ROWS = _rows_of(
    "minilm", "modernbert", "resnet50", "vit", "whisper", "smollm2", "ppocr", "silero"
)
INT16_ROWS = [key for key, row in ROWS.items() if row.in_mean]
LONG_ROWS = _rows_of("minilm", "resnet50", "vit", "whisper", "smollm2", "piper", "ppocr")[1:]
SHARED_ROWS = ["minilm-1x16", "minilm-1x128", "vit"]

SECTIONS = {
    "preparing": Section("First preparation", "preparing.measure", list(MODELS)),
    "first-load": Section(
        "First load of a 4-bit decoder", "preparing.measure_decoder", ["billion-q4", "8b-q4"]
    ),
    "growth": Section("Preparing ten times the nodes", "preparing.measure_growth"),
    "latency": Section(
        "Latency and error",
        "latency.measure",
        list(ROWS),
        "latency.summarize",
        shown_columns=[
            "onnxkiln",
            "ORT",
            "OpenVINO",
            "speed over ORT",
            "speed over the faster peer",
            "onnxkiln error",
        ],
        shown_rows=[*(row.title for row in ROWS.values()), f"{ALL}*"],
    ),
    "vision": Section("Shallow and quantized layers", "latency.measure_vision", list(VISION_ROWS)),
    "delegated": Section("One step on ONNX Runtime", "latency.measure_delegated"),
    "padding": Section("Padded batches", "padding.measure", ["reranker", "minilm"]),
    "libraries": Section(
        "Libraries, end to end",
        "libraries.measure",
        list(LIBRARIES),
        "libraries.summarize",
        shown_columns=["ORT", "onnxkiln", "speed over ORT", 'with padding="skip"'],
    ),
    "exec": Section(
        "Other languages, under exec",
        "commands.measure",
        ["node", "transformers", "sherpa"],
        shown_columns=["ORT", "onnxkiln", "speed over ORT", "opens sooner", "of Python's speed"],
    ),
    "short": Section("A short script, under exec", "commands.measure_short_script"),
    "peak": Section(
        "Share of the FMA peak",
        "peak.measure",
        [f"{row}{cpu}" for cpu in ("", "@x86-64-v3") for row in ("minilm-8x128", "vit")],
    ),
    "int16": Section("int16", "precision.measure_int16", INT16_ROWS, "precision.summarize_int16"),
    "formats": Section(
        "auto and int8 against float32",
        "precision.measure_formats",
        ["minilm-1x16", "minilm-1x128", "mpnet", "dinov2", "convnext", "mobilenet", "smollm2"],
    ),
    "auto": Section(
        "Preparing with auto", "precision.measure_preparing", ["minilm-1x128", "dinov2", "smollm2"]
    ),
    "bf16": Section(
        "bf16",
        "precision.measure_bf16",
        BF16_ROWS,
        "precision.summarize_bf16",
        shown_rows=["MiniLM 1×128", "ResNet*", "ViT*", "Whisper*", "Modern*", f"{ALL}*"],
    ),
    "int8": Section("int8", "precision.measure_int8", _rows_of("minilm"), shown_rows=["*1×128"]),
    "start": Section(
        "Warm start", "sharing.measure_start", SHARED_ROWS, shown_rows=["MiniLM 1×128*"]
    ),
    "first": Section(
        "The first answer on an empty cache", "sharing.measure_first_answer", SHARED_ROWS[1:]
    ),
    "memory": Section("Shared weights", "sharing.measure_memory", SHARED_ROWS[1:]),
    "ort": Section("The ort target", "sharing.measure_ort_target", SHARED_ROWS),
    "library": Section(
        "An exported library", "library.measure", ["minilm-1x16", "minilm-1x128", "silero"]
    ),
    "threads": Section("Two threads against one", "scaling.measure_threads", LONG_ROWS),
    "division": Section("How the plan divides", "scaling.measure_division", list(ROWS)),
    "processes": Section(
        "Four busy processes", "scaling.measure_processes", ["minilm-1x128", "resnet50"]
    ),
    "batch": Section("Ten times the batch", "scaling.measure_batch", ["minilm-1x128", "resnet50"]),
    "idle": Section("An idle session", "scaling.measure_idle"),
    "generation": Section(
        "Generating with SmolLM2, in tokens a second",
        "generation.measure",
        [f"{weights}-{n}" for weights in ("4-bit", "8-bit", "float32") for n in (128, 1920)],
    ),
    "chat": Section(
        "Chats with SmolLM2 in 4 bits",
        "chat.measure",
        ["second-turn", "edit", "prose", "schema", "pause", "sixteen", "sixteen-llama"],
    ),
    "quality": Section("Agreement with float32", "generation.measure_quality"),
    "speech": Section("Transcribing 30 s into 100 tokens", "generation.measure_whisper"),
    "embedding": Section("Embedding, from text to vectors", "tasks.measure_embedding"),
    "transcription": Section("Transcribing, from a file to text", "tasks.measure_transcription"),
    "steps": Section(
        "The steps of generating", "generation.measure_steps", ["eight", "sampling", "billion"]
    ),
    "trees": Section(
        "Tree ensembles",
        "trees.measure",
        ["forest", "xgboost", "lightgbm", "many"],
        shown_columns=["onnxkiln", "ORT", "its library", "lleaves", "speed over ORT"],
    ),
    "text": Section(
        "Text pipelines",
        "text.measure",
        ["tfidf", "columns"],
        shown_columns=["onnxkiln", "ORT", "speed over ORT"],
    ),
    "operators": Section(
        "Each operator alone",
        "operators.measure",
        list(FAMILIES),
        "operators.summarize",
        shown_rows=[f"{ALL}*", "Over*"],
    ),
    "merging": Section("Merged inputs", "merging.measure", ["63-inputs", "702-inputs"]),
    "batching": Section("The Batcher", "batching.measure"),
    "serving": Section("The server and Ray", "serving.measure"),
    "openai": Section(
        "The routes for the openai client",
        "openai_routes.measure",
        ["embeddings", "batches", "chat", "stream"],
    ),
    "overload": Section(
        "The server under unlucky clients",
        "overload.measure",
        ["hang-up", "stall", "abandon", "stop", "json"],
    ),
    "web": Section(
        "In Chromium, beside onnxruntime-web",
        "web.measure",
        [*(key for key, row in ROWS.items() if row.in_mean), "minilm-int8", "decoding", "start"],
        "web.summarize",
        shown_columns=["onnxkiln", "onnxruntime-web", "speed over it", "with no relaxed SIMD"],
    ),
    "nodes": Section("Nodes after clean-up", "nodes.measure"),
    "webgpu": Section("WebGPU and float16", "webgpu.measure"),
}
