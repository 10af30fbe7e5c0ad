"""Tiny folders for embedding and reranking, and their answers in NumPy."""

import numpy as np

from tests.support.decoders import END, START, VOCABULARY, byte_tokenizer, export_folder
from tests.support.models import build, normal

WIDTH, LONGEST = 16, 24
WEIGHTS = {
    "table": normal(VOCABULARY, WIDTH, seed=1),
    "places": normal(LONGEST, WIDTH, seed=2),
    "kinds": normal(2, WIDTH, seed=3),
    "head": normal(WIDTH, 1, seed=4),
}
_INPUTS = "int64[B,S] input_ids, int64[B,S] attention_mask, int64[B,S] token_type_ids"
# Each position also gets the mean of its text, so that padding or a neighbour would show.
_BODY = """
    shape = Shape(input_ids)
    length = Slice(shape, one, two)
    where = Slice(places, zero, length)
    words = Gather(table, input_ids)
    sides = Gather(kinds, token_type_ids)
    placed = Sum(words, where, sides)
    context = ReduceMean<axes = [1]>(placed)
    mixed = Add(placed, context)
    last_hidden_state = Tanh(mixed)
"""
_CONSTANTS = WEIGHTS | {"zero": [0], "one": [1], "two": [2]}


def encoder(outputs=f"float[B,S,{WIDTH}] last_hidden_state", more=""):
    return build(f"({_INPUTS}) => ({outputs}) {{ {_BODY} {more} }}", _CONSTANTS)


def cross_encoder():
    more = "first = ReduceMean<axes = [1], keepdims = 0>(last_hidden_state)\n"
    return encoder("float[B,1] logits", more + "logits = MatMul(first, head)")


def token_vectors(first, second=None):
    """A token is a byte. A text is <start> first <end>, and a pair goes on with second <end>."""
    ids = [START, *first.encode(), END]
    kinds = [0] * len(ids)
    if second is not None:
        ids += [*second.encode(), END]
        kinds += [1] * (len(ids) - len(kinds))
    placed = WEIGHTS["table"][ids] + WEIGHTS["places"][: len(ids)] + WEIGHTS["kinds"][kinds]
    return np.tanh(placed + placed.mean(0))


def _tokenizer():
    def special(text, kind=0):
        return {"SpecialToken": {"id": text, "type_id": kind}}

    single = [special("<start>"), {"Sequence": {"id": "A", "type_id": 0}}, special("<end>")]
    tokens = {"<start>": START, "<end>": END}
    return byte_tokenizer() | {
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}, special("<end>", 1)],
            "special_tokens": {t: {"id": t, "ids": [n], "tokens": [t]} for t, n in tokens.items()},
        }
    }


def modules(*kinds):
    return [
        {"path": f"{n}_{kind}" if n else "", "type": f"sentence_transformers.models.{kind}"}
        for n, kind in enumerate(("Transformer", *kinds))
    ]


def embedding_folder(folder, files=()):
    """As sentence-transformers saves a model: mean pooling, and then normalizing."""
    usual = {
        "onnx/model.onnx": encoder(),
        "config.json": {"architectures": ["BertModel"], "max_position_embeddings": LONGEST},
        "tokenizer.json": _tokenizer(),
        "modules.json": modules("Pooling", "Normalize"),
        "1_Pooling/config.json": {"pooling_mode_mean_tokens": True},
    }
    return export_folder(folder, usual | dict(files))


def reranking_folder(folder, files=()):
    config = {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "LABEL_0"}}
    usual = {
        "model.onnx": cross_encoder(),
        "config.json": config | {"max_position_embeddings": LONGEST},
        "tokenizer.json": _tokenizer(),
    }
    return export_folder(folder, usual | dict(files))
