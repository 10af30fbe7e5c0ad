"""Decoders whose text cannot be cut into steps at will, and what a run over a whole text gives."""

import numpy as np
import onnxruntime

from tests.support.models import build, normal

WORDS, HEAD, CONTEXT = 50, 16, 700
_ANGLES = np.arange(CONTEXT)[:, None] / 100 ** (np.arange(HEAD // 2) / (HEAD // 2))
_CONSTANTS = {
    "table": normal(WORDS, 2 * HEAD, seed=1),
    "mix": normal(2 * HEAD, 6 * HEAD, seed=2) / 3,
    "head": normal(2 * HEAD, WORDS, seed=3),
    "near_cos": np.float32(np.cos(_ANGLES)),
    "near_sin": np.float32(np.sin(_ANGLES)),
    "far_cos": np.float32(np.cos(_ANGLES / 7)),
    "far_sin": np.float32(np.sin(_ANGLES / 7)),
    "one": 1,
    "zero": 0,
    "axis": [1],
    "limit": 300,
    "real_limit": 300.0,
    "low": -1e9,
    "lowest": float(np.finfo(np.float32).min),
    "shown": 0.0,
    "window": 30,
    "middle": [1, 2],
    "sinks": np.float32([0.5, 3]),
    "in_heads": [0, 0, 2, HEAD],
    "joined": [0, 0, 2 * HEAD],
}
ONE_TABLE = "cos = Identity(near_cos)  sin = Identity(near_sin)"
BY_IF = """is_far = Greater(total, limit)
    cos, sin = If(is_far) <
        then_branch = a () => (float[?,?] c1, float[?,?] s1) {
            c1 = Identity(far_cos)  s1 = Identity(far_sin) },
        else_branch = b () => (float[?,?] c2, float[?,?] s2) {
            c2 = Identity(near_cos)  s2 = Identity(near_sin) }>"""
BY_WHERE = "cos = Where(is_far, far_cos, near_cos)  sin = Where(is_far, far_sin, near_sin)"


def _decoder(prelude, layer, last_axis):
    slots = [f"{n}.{part}" for n in range(2) for part in ("key", "value")]
    pasts = "".join(f', float[B,2,P,{last_axis}] "past.{slot}"' for slot in slots)
    presents = "".join(f', float[B,2,T,{last_axis}] "present.{slot}"' for slot in slots)
    layers = "".join(
        f"""
        mixed{n} = MatMul(x{n}, mix)
        q{n}, k{n}, v{n} = Split<axis = -1, num_outputs = 3>(mixed{n})
        {layer(n)}
        x{n + 1} = Add(x{n}, y{n})"""
        for n in range(2)
    )
    text = f"""(int64[B,N] input_ids, int64[B,T] attention_mask{pasts})
        => (float[B,N,{WORDS}] logits{presents}) {{
        new_shape = Shape(input_ids)
        new = Gather(new_shape, one)
        mask_shape = Shape(attention_mask)
        total = Gather(mask_shape, one)
        x0 = Gather(table, input_ids)
        {prelude}
        {layers}
        logits = MatMul(x2, head)
    }}"""
    used = {name: value for name, value in _CONSTANTS.items() if name in text}
    return build(text, used, opset=18, ir_version=10, domains={"com.microsoft": 1})


def rotary_decoder(tables=ONE_TABLE, attributes="", sinks=False):
    """As onnxruntime-genai builds them, with a name for the head size. `tables` makes cos, sin."""
    prelude = f"""total32 = Cast<to = 6>(total)
        counts = ReduceSum<keepdims = 0>(attention_mask, axis)
        last = Sub(counts, one)
        last32 = Cast<to = 6>(last)
        {tables}"""

    rest = ', "", "", sinks' * sinks

    def layer(n):
        return f"""y{n}, "present.{n}.key", "present.{n}.value" = com.microsoft.GroupQueryAttention
            <num_heads = 2, kv_num_heads = 2, do_rotary = 1 {attributes}>
            (q{n}, k{n}, v{n}, "past.{n}.key", "past.{n}.value", last32, total32, cos, sin{rest})"""

    return _decoder(prelude, layer, "kv_cache_dim")


def masked_decoder(rows, columns, diagonal):
    """Its mask has this shape, and hides what lies from this diagonal on."""
    prelude = f"""past = Sub(total, new)
        after_past = Add(past, one)
        rows = Unsqueeze({rows}, zero_axis)
        columns = Unsqueeze({columns}, zero_axis)
        mask_size = Concat<axis = 0>(rows, columns)
        all_low = Expand(low, mask_size)
        bias = Trilu(all_low, {diagonal})"""
    return _decoder_with_bias(prelude)


IN_WINDOW = "edge = Sub(queries, window)  near = Greater(keys, edge)"


def window_decoder(near=IN_WINDOW, low="lowest"):
    """As optimum exports them, with a window only in the mask, which shows the `near` keys."""
    return _decoder_with_bias(f"""past = Sub(total, new)
        keys = Range(zero, total, one)
        places = Range(past, total, one)
        queries = Unsqueeze(places, axis)
        {near}
        earlier = LessOrEqual(keys, queries)
        flags = Cast<to = 9>(attention_mask)
        real = Unsqueeze(flags, middle)
        both = And(earlier, near)
        visible = And(both, real)
        bias = Where(visible, shown, {low})""")


def _decoder_with_bias(prelude):
    def layer(n):
        heads = "".join(
            f"""{x}s{n} = Reshape({x}{n}, in_heads)
            {x}h{n} = Transpose<perm = [0, 2, 1, 3]>({x}s{n})\n"""
            for x in "qkv"
        )
        return f"""{heads}
            "present.{n}.key" = Concat<axis = 2>("past.{n}.key", kh{n})
            "present.{n}.value" = Concat<axis = 2>("past.{n}.value", vh{n})
            keys{n} = Transpose<perm = [0, 1, 3, 2]>("present.{n}.key")
            products{n} = MatMul(qh{n}, keys{n})
            scores{n} = Add(products{n}, bias)
            shares{n} = Softmax(scores{n})
            sums{n} = MatMul(shares{n}, "present.{n}.value")
            back{n} = Transpose<perm = [0, 2, 1, 3]>(sums{n})
            y{n} = Reshape(back{n}, joined)"""

    return _decoder("zero_axis = Constant<value_ints = [0]>()\n" + prelude, layer, HEAD)


def prompt_of(count):
    return np.random.default_rng(count).integers(1, WORDS, count).tolist()


def greedy_without_a_cache(model, prompt, count):
    session, tokens = onnxruntime.InferenceSession(model.SerializeToString()), list(prompt)
    past = {each.name: np.zeros((1, 2, 0, HEAD), np.float32) for each in model.graph.input[2:]}
    for _ in range(count):
        feed = {"input_ids": np.array([tokens]), "attention_mask": np.ones((1, len(tokens)), int)}
        tokens.append(int(session.run(["logits"], feed | past)[0][0, -1].argmax()))
    return tokens[len(prompt) :]
