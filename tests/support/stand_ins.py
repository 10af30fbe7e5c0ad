"""Tiny models and files that take the place of those which the manual's examples name.

To let an example use a new one, add a function with `@stands_in_for("its name")`. It is called for
each page that has that name in quotes, and writes the file or folder at the path that it is given.
"""

from collections.abc import Callable
from pathlib import Path

import onnx

import onnxkiln
from tests.support import decoders, encoders, speech
from tests.support.models import MINILM, build, normal

STAND_INS: dict[str, Callable[[Path], object]] = {}

CHAT_TEMPLATE = (
    "{% for message in messages %}<start>{{ message.role }}\n{{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)


def stands_in_for(name):
    return lambda write: STAND_INS.setdefault(name, write)


@stands_in_for("model.onnx")
def image_classifier(path):
    graph = """(float[N,3,H,W] image) => (float[N,4] scores) {
        means = ReduceMean<axes = [2, 3], keepdims = 0>(image)
        scores = MatMul(means, weights)
    }"""
    onnx.save(build(graph, {"weights": normal(3, 4)}), path)


@stands_in_for("smollm2")
def chat_model(path):
    files = {"model.onnx": decoders.decoder(), "chat_template.jinja": CHAT_TEMPLATE}
    decoders.export_folder(path, files)


stands_in_for("whisper-tiny")(speech.whisper_folder)
stands_in_for("ms-marco-MiniLM-L6-v2-onnx")(encoders.reranking_folder)


@stands_in_for("talk.wav")
def recording(path):
    speech.write_wav(path, speech.beeps(3))


@stands_in_for("churn.onnx")
def tabular_model(path):
    onnx.save(build("(float[N,2] x) => (float[N,2] p) { p = Sigmoid(x) }"), path)


@stands_in_for("silero_vad.onnx")
def voice_detector(path):
    graph = """(float[B,N] input, float[B,1] state, int64 sr)
        => (float[B,1] output, float[B,1] stateN) {
        level = ReduceMean<axes = [1]>(input)
        stateN = Add(state, level)
        output = Sigmoid(stateN)
    }"""
    onnx.save(build(graph), path)


@stands_in_for("tokens.parquet")
def tokenized_texts(path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    columns = {"input_ids": [[101, 102]], "attention_mask": [[1, 1]], "token_type_ids": [[0, 0]]}
    pq.write_table(pa.table({"id": [7], **columns}), path)
    onnxkiln.prepare(MINILM)  # The example runs without a network.
