"""Tiny decoders with random weights, in each exporter's spelling, and a plain greedy loop."""

import json
from pathlib import Path

import numpy as np
import onnx

from tests.support.models import build, normal, ort_answer

VOCABULARY, HEADS, FEATURES, LAYERS, CONTEXT = 259, 2, 16, 2, 600
WIDTH = HEADS * FEATURES
END, START = 256, 257
SPELLINGS = ("concat", "attention", "grouped", "multi_head")
SLOTS = [f"{layer}.{part}" for layer in range(LAYERS) for part in ("key", "value")]

_WEIGHTS = {
    "table": normal(VOCABULARY, WIDTH, seed=1),
    "places": normal(CONTEXT, WIDTH, seed=2),
    "head": normal(WIDTH, VOCABULARY, seed=3) / 2,
    "gain": 1 + normal(WIDTH, seed=4) / 8,
    **{
        f"{name}{layer}": normal(WIDTH, WIDTH, seed=10 * layer + number) / 5
        for layer in range(LAYERS)
        for number, name in enumerate(("wq", "wk", "wv", "wo", "wc"))
    },
    "in_heads": [0, 0, HEADS, FEATURES],
    "joined": [0, 0, WIDTH],
    "scale": FEATURES**-0.5,
    "hidden": -1e9,
    "nothing": 0.0,
    "one": 1,
    "zero": 0,
    "axis_one": [1],
    "middle": [1, 2],
}


def _heads(name, source):
    return f"""{name}_split = Reshape({source}, in_heads)
        {name} = Transpose<perm = [0, 2, 1, 3]>({name}_split)"""


def _attention(spelling, n, has_past):
    """From q, k and v of layer `n` to `mixed`, with the present keys and values."""
    past = f'"past_key_values.{n}.key", "past_key_values.{n}.value"'
    results = f'mixed{n}, "present.{n}.key", "present.{n}.value"'
    if spelling == "attention":
        heads = f"is_causal = 1, q_num_heads = {HEADS}, kv_num_heads = {HEADS}"
        return f'{results} = Attention<{heads}>(q{n}, k{n}, v{n}, "", {past})'
    if spelling == "grouped":
        return f"""{results} = com.microsoft.GroupQueryAttention
            <num_heads = {HEADS}, kv_num_heads = {HEADS}>
            (q{n}, k{n}, v{n}, {past}, ends, total32)"""
    if spelling == "multi_head":
        return f"""{results} = com.microsoft.MultiHeadAttention
            <num_heads = {HEADS}, unidirectional = 1>(q{n}, k{n}, v{n}, "", "", "", {past})"""
    appends = (
        f'"present.{n}.{part}" = '
        + (f'Concat<axis = -2>("past_key_values.{n}.{part}", ' if has_past else "Identity(")
        + f"{part[0]}h{n})"
        for part in ("key", "value")
    )
    return "\n".join([*(_heads(f"{x}h{n}", f"{x}{n}") for x in "qkv"), *appends]) + (
        f"""
        keys{n} = Transpose<perm = [0, 1, 3, 2]>("present.{n}.key")
        products{n} = MatMul(qh{n}, keys{n})
        scaled{n} = Mul(products{n}, scale)
        scores{n} = Add(scaled{n}, bias)
        weights{n} = Softmax(scores{n})
        sums{n} = MatMul(weights{n}, "present.{n}.value")
        back{n} = Transpose<perm = [0, 2, 1, 3]>(sums{n})
        mixed{n} = Reshape(back{n}, joined)"""
    )


def _body(spelling, has_past, cross=""):
    """`cross` is "first" or "later", in a decoder that follows an encoder."""
    text = """
        mask_shape = Shape(attention_mask)
        total = Gather(mask_shape, one)
        total32 = Cast<to = 6>(total)
        counts = ReduceSum<keepdims = 0>(attention_mask, axis_one)
        ends64 = Sub(counts, one)
        ends = Cast<to = 6>(ends64)
        all_places = Range(zero, total, one)
        query_places = Unsqueeze(position_ids, axis_one)
        column = Transpose<perm = [0, 2, 1]>(query_places)
        earlier3 = LessOrEqual(all_places, column)
        earlier = Unsqueeze(earlier3, axis_one)
        shown2 = Cast<to = 9>(attention_mask)
        shown = Unsqueeze(shown2, middle)
        visible = And(earlier, shown)
        bias = Where(visible, nothing, hidden)
        words = Gather(table, input_ids)
        where = Gather(places, position_ids)
    """
    if cross == "first":
        text += f"""summary = ReduceMean<axes = [1]>(encoder_hidden_states)
            {_heads("source", "summary")}
            "present.0.encoder.key" = Identity(source)"""
    if cross == "later":
        text += """summary = Reshape("past_key_values.0.encoder.key", one_row)"""
    text += "\nstart = Add(words, where)\n"
    text += "x0 = Add(start, summary)" if cross else "x0 = Identity(start)"
    for n in range(LAYERS):
        text += f"""
        normal{n} = LayerNormalization(x{n}, gain)
        q{n} = MatMul(normal{n}, wq{n})
        k{n} = MatMul(normal{n}, wk{n})
        v{n} = MatMul(normal{n}, wv{n})
        {_attention(spelling, n, has_past)}
        out{n} = MatMul(mixed{n}, wo{n})
        y{n} = Add(x{n}, out{n})
        wide{n} = MatMul(y{n}, wc{n})
        bent{n} = Tanh(wide{n})
        x{n + 1} = Add(y{n}, bent{n})"""
    return f"{text}\nlast = LayerNormalization(x{LAYERS}, gain)\nlogits = MatMul(last, head)"


_INPUTS = "int64[B,N] input_ids, int64[B,T] attention_mask, int64[B,N] position_ids"
_PASTS = "".join(f', float[B,{HEADS},P,{FEATURES}] "past_key_values.{slot}"' for slot in SLOTS)
_LOGITS = f"float[B,N,{VOCABULARY}] logits"
_PRESENTS = "".join(f', float[B,{HEADS},T,{FEATURES}] "present.{slot}"' for slot in SLOTS)
_ENCODED = f", float[B,S,{WIDTH}] encoder_hidden_states"
_CROSS = f', float[B,{HEADS},1,{FEATURES}] "%s.0.encoder.key"'


def _model(inputs, outputs, body, opset=17):
    weights = _WEIGHTS | {"one_row": [0, 1, WIDTH]}
    used = {name: value for name, value in weights.items() if name in body}
    text = f"({inputs}) => ({outputs}) {{ {body} }}"
    return build(text, used, opset=opset, ir_version=10, domains={"com.microsoft": 1})


def decoder(spelling="concat"):
    opset = 23 if spelling == "attention" else 17
    return _model(_INPUTS + _PASTS, _LOGITS + _PRESENTS, _body(spelling, True), opset)


def decoder_without_past(presents=False, cross=False):
    outputs = _LOGITS + _PRESENTS * presents + _CROSS % "present" * cross
    return _model(_INPUTS + _ENCODED * cross, outputs, _body("concat", False, "first" * cross))


def decoder_after_encoder():
    inputs = _INPUTS + _PASTS + _CROSS % "past_key_values"
    return _model(inputs, _LOGITS + _PRESENTS, _body("concat", True, "later"))


def merged_decoder():
    """As optimum merges them: the branch with a past gives the encoder's keys empty."""
    first, later = decoder_without_past(True, True), decoder_after_encoder()
    empty = onnx.numpy_helper.from_array(np.zeros((0, HEADS, 1, FEATURES), np.float32))
    name = "present.0.encoder.key"
    later.graph.node.append(onnx.helper.make_node("Constant", [], [name], value=empty))
    later.graph.output.append(onnx.helper.make_tensor_value_info(name, 1, empty.dims))
    inputs = _INPUTS + _ENCODED + _PASTS + _CROSS % "past_key_values" + ", bool[1] use_cache_branch"
    merged = _model(inputs, _LOGITS + _PRESENTS + _CROSS % "present", "")
    weights = {each.name: each for half in (first, later) for each in half.graph.initializer}
    merged.graph.initializer.extend(weights.values())
    branches = {}
    for side, half in (("then_branch", later), ("else_branch", first)):
        own = {output for node in half.graph.node for output in node.output}
        for names in (names for node in half.graph.node for names in (node.input, node.output)):
            names[:] = [f"{side}/{each}" if each in own else each for each in names]
        for output in half.graph.output:
            output.name = f"{side}/{output.name}"
        branches[side] = onnx.helper.make_graph(half.graph.node, side, [], half.graph.output)
    outputs = [output.name for output in merged.graph.output]
    merged.graph.node.append(onnx.helper.make_node("If", ["use_cache_branch"], outputs, **branches))
    return merged


def encoder():
    body = "rows = Gather(table, input_ids)\nlast_hidden_state = Mul(rows, gain)"
    inputs = "int64[B,S] input_ids, int64[B,S] attention_mask"
    return _model(inputs, f"float[B,S,{WIDTH}] last_hidden_state", body)


def framer():
    """No decoder: it cuts samples into frames of 4 and keeps the rest, beside a cache of all."""
    return build(
        """(float[N] x, float[M] buffer, float[P] past)
            => (float[F,4] frames, float[K] new_buffer, float[T] present) {
            present = Concat<axis = 0>(past, x)
            all = Concat<axis = 0>(buffer, x)
            size = Shape(all)
            count = Div(size, four)
            cut = Mul(count, four)
            whole = Slice(all, zero, cut)
            frames = Reshape(whole, rows)
            new_buffer = Slice(all, cut, size)
        }""",
        {"four": [4], "zero": [0], "rows": [-1, 4]},
    )


def step_inputs(tokens, past=0):
    ids = np.atleast_2d(np.array(tokens, np.int64))
    batch, count = ids.shape
    return {
        "input_ids": ids,
        "attention_mask": np.ones((batch, past + count), np.int64),
        "position_ids": np.tile(np.arange(past, past + count), (batch, 1)),
    }


def logits_of(tokens):
    """ONNX Runtime's logits for a whole sequence, with no cache."""
    return ort_answer(decoder_without_past(), step_inputs(tokens))["logits"]


def greedy(prompt, count, source=None):
    """ONNX Runtime's continuation. `source` are the tokens of an encoder."""
    tokens, model, extra = list(prompt), decoder_without_past(cross=source is not None), {}
    if source is not None:
        ids = np.array([source])
        encoded = ort_answer(encoder(), {"input_ids": ids, "attention_mask": np.ones_like(ids)})
        extra = {"encoder_hidden_states": encoded["last_hidden_state"]}
    for _ in range(count):
        tokens.append(int(ort_answer(model, step_inputs(tokens) | extra)["logits"][0, -1].argmax()))
    return tokens[len(prompt) :]


def tokenizer_json(pieces, pre_tokenizer, decoder):
    """The pieces are numbered from 0, and two special tokens follow them."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": number, "content": text, "special": True, **flags}
            for number, text in enumerate(("<end>", "<start>"), len(pieces))
        ],
        "pre_tokenizer": pre_tokenizer,
        "decoder": decoder,
        "model": {"type": "BPE", "vocab": {p: n for n, p in enumerate(pieces)}, "merges": []},
    }


def byte_tokenizer():
    """A token's id is its byte, so that most characters take several."""
    hidden = [*range(33), *range(127, 161), 173]  # These bytes go by other letters.
    pieces = [chr(256 + hidden.index(byte) if byte in hidden else byte) for byte in range(256)]
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    return tokenizer_json(pieces, level, level)


def export_folder(folder: Path, files) -> Path:
    """Write models, JSON and text by their names, beside a config and a tokenizer unless None."""
    config = {"eos_token_id": END, "decoder_start_token_id": START}
    usual = {
        "config.json": config | {"max_position_embeddings": CONTEXT},
        "tokenizer.json": byte_tokenizer(),
    }
    for name, content in (usual | files).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, onnx.ModelProto):
            onnx.save(content, folder / name)
        elif content is not None:
            text = content if isinstance(content, str) else json.dumps(content)
            (folder / name).write_text(text, "utf-8")
    return folder
