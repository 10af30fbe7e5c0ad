"""An Embedder follows its folder, as sentence-transformers would."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import save_file

from onnxkiln import Cancelled, Embedder, InputError, KilnError, ModelError, Reranker
from tests.support import encoders
from tests.support.encoders import LONGEST, WIDTH, embedding_folder, modules, token_vectors
from tests.support.models import build, normal

TEXTS = ["a cat", "", "Köln 東京", "b"]


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, np.float32(expected), atol=1e-5, strict=True)


def embedded(folder, files, texts=TEXTS, pooling=None, **arguments):
    with Embedder(embedding_folder(folder, files), pooling, target="native") as embedder:
        return embedder.embed(texts, **arguments)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    with Embedder(embedding_folder(tmp_path_factory.mktemp("model")), target="native") as opened:
        yield opened


def test_texts_of_any_length_get_their_own_unit_vectors(embedder):
    texts = [*TEXTS, "x" * 100_000]
    kept = [*TEXTS, "x" * (LONGEST - 2)]
    found = embedder.embed(texts, on_tokens=(counts := []).append)
    assert_close(found, unit([token_vectors(text).mean(0) for text in kept]))
    assert counts == [len(text.encode()) + 2 for text in kept]
    assert (embedder.dimensions, embedder.context_limit) == (WIDTH, LONGEST)
    assert embedder.embed([]).shape == (0, WIDTH)
    assert (embedder.embed("a cat") == embedder.embed(TEXTS)[0]).all()


def test_a_decoder_that_leaves_its_head_size_free_embeds(tmp_path):
    """onnxruntime-genai's builder gives that axis a name."""
    key, value = '"past_key_values.0.key"', '"past_key_values.0.value"'
    model = build(
        f"""(int64[B,S] input_ids, int64[B,S] attention_mask,
             float[B,1,P,D] {key}, float[B,1,P,D] {value})
        => (float[B,S,{WIDTH}] last_hidden_state, float[B,1,T,D] keys, float[B,1,T,D] values) {{
            mask = Cast<to = 6>(attention_mask)
            counts = ReduceSum<keepdims = 0>(mask, axes)
            ends = Sub(counts, one)
            total = ReduceMax<keepdims = 0>(counts)
            x = Gather(table, input_ids)
            last_hidden_state, keys, values = com.microsoft.GroupQueryAttention
                <num_heads = 1, kv_num_heads = 1>(x, x, x, {key}, {value}, ends, total)
        }}""",
        {"table": encoders.WEIGHTS["table"], "axes": [1], "one": np.int32(1)},
        domains={"com.microsoft": 1},
    )
    x = encoders.WEIGHTS["table"][[encoders.START, *b"a cat", encoders.END]]
    weights = np.exp(x @ x[-1] / np.sqrt(WIDTH))
    found = embedded(tmp_path, {"onnx/model.onnx": model}, ["a cat"], pooling="last")
    assert_close(found, unit([weights @ x]))


def test_a_shortened_unit_vector_is_a_unit_vector(embedder):
    assert_close(embedder.embed(TEXTS, dimensions=4), unit(embedder.embed(TEXTS)[:, :4]))


def test_a_stream_of_texts_is_read_only_a_bounded_way_ahead(embedder):
    numbers = itertools.count()
    vectors = embedder.embed_each(f"text {number}" for number in numbers)
    assert_close(next(vectors), embedder.embed("text 0"))
    assert next(numbers) < 10_000


def test_concurrent_calls_get_the_same_bits_as_one_call(embedder):
    texts = [f"text {'x' * (n % 9)}{n}" for n in range(64)]
    with ThreadPoolExecutor(8) as pool:
        assert (np.stack([*pool.map(embedder.embed, texts)]) == embedder.embed(texts)).all()


@pytest.mark.parametrize(
    ("config", "pool"),
    [
        ({"pooling_mode_cls_token": True}, lambda x: x[0]),
        ({"pooling_mode": "lasttoken"}, lambda x: x[-1]),
        ({"pooling_mode": "mean_sqrt_len_tokens"}, lambda x: x.sum(0) / len(x) ** 0.5),
        (
            {"pooling_mode_weightedmean_tokens": True},
            lambda x: np.arange(1, len(x) + 1) @ x / sum(range(len(x) + 1)),
        ),
        (
            {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True},
            lambda x: np.r_[x.max(0), x.mean(0)],
        ),
    ],
)
def test_pooling_follows_the_folder(config, pool, tmp_path):
    files = {"modules.json": modules("Pooling"), "1_Pooling/config.json": config}
    assert_close(embedded(tmp_path, files), [pool(token_vectors(text)) for text in TEXTS])


def test_a_folder_that_does_not_say_how_to_pool_asks(tmp_path):
    with pytest.raises(ModelError, match='pooling="mean"'):
        embedded(tmp_path, {"modules.json": None})
    found = embedded(tmp_path, {"modules.json": None}, pooling="last")
    assert_close(found, [token_vectors(text)[-1] for text in TEXTS])


def test_pooling_inside_the_graph_is_used(tmp_path):
    more = "sentence_embedding = ReduceMax<axes = [1], keepdims = 0>(last_hidden_state)"
    outputs = f"float[B,S,{WIDTH}] last_hidden_state, float[B,{WIDTH}] sentence_embedding"
    files = {"modules.json": None, "onnx/model.onnx": encoders.encoder(outputs, more)}
    assert_close(embedded(tmp_path, files), [token_vectors(text).max(0) for text in TEXTS])


def test_dense_layers_follow_the_pooling(tmp_path):
    weight, bias = normal(5, WIDTH), normal(5)
    files = {"modules.json": modules("Pooling", "Dense"), "2_Dense/config.json": {}}
    with pytest.raises(ModelError, match=r"no 2_Dense/model\.safetensors"):
        embedded(tmp_path, files)
    save_file(
        {"linear.weight": weight, "linear.bias": bias}, tmp_path / "2_Dense/model.safetensors"
    )
    expected = [np.tanh(weight @ token_vectors(text).mean(0) + bias) for text in TEXTS]
    assert_close(embedded(tmp_path, files), expected)


def test_prompts_case_and_the_longest_length_follow_the_folder(tmp_path):
    files = {
        "config_sentence_transformers.json": {
            "prompts": {"query": "q: ", "passage": "p: "},
            "default_prompt_name": "passage",
        },
        "1_Pooling/config.json": {"pooling_mode": "mean", "include_prompt": False},
        "sentence_bert_config.json": {"max_seq_length": 10, "do_lower_case": True},
    }
    for name, read in (("query", "q: abcde"), (None, "p: abcde")):
        found = embedded(tmp_path, files, "ABCDEFGH", prompt_name=name)
        assert_close(found, unit(token_vectors(read)[4:].mean(0)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"texts": ["a", None]}, r"texts\[1\] must be a string, not None"),
        ({"texts": {"a": "b"}}, "must be a list of strings, not dict"),
        ({"texts": ["\ud83d"]}, "surrogate"),
        ({"texts": "a", "prompt_name": "title"}, "no prompt 'title'"),
        ({"texts": "a", "dimensions": WIDTH + 1}, f"the model has {WIDTH}"),
        ({"texts": "a", "dimensions": 0}, "dimensions"),
    ],
)
def test_bad_arguments_are_named(embedder, arguments, message):
    with pytest.raises(InputError, match=message):
        embedder.embed(**arguments)


def test_a_module_that_is_not_supported_is_refused(tmp_path):
    with pytest.raises(ModelError, match="LSTM"):
        embedded(tmp_path, {"modules.json": modules("LSTM", "Pooling")})


def test_a_call_can_be_cancelled_and_a_closed_embedder_refuses(tmp_path):
    cancel = threading.Event()

    def texts():
        yield from ["a"] * 100
        cancel.set()
        yield from itertools.repeat("a")

    with Embedder(embedding_folder(tmp_path), target="native") as embedder:
        with pytest.raises(Cancelled):
            embedder.embed(texts(), cancel=cancel)
        assert embedder.embed("a").shape == (WIDTH,)
    with pytest.raises(KilnError, match="closed"):
        embedder.embed("a")


def test_a_reranker_scores_pairs_and_cuts_the_longer_text(tmp_path):
    documents, kept = ["a cat", "", "y" * 1000], ["a cat", "", "y" * (LONGEST - 6)]
    logits = [token_vectors("who", text).mean(0) @ encoders.WEIGHTS["head"][:, 0] for text in kept]
    with Reranker(encoders.reranking_folder(tmp_path), target="native") as reranker:
        assert_close(reranker.score("who", documents), 1 / (1 + np.exp(-np.array(logits))))
        assert reranker.score("who", []).shape == (0,)
        reranker.score("who", documents, on_tokens=(counts := []).append)
        assert counts == [11, 6, LONGEST]
    settings = {"activation_fn": "torch.nn.modules.linear.Identity"}
    encoders.reranking_folder(tmp_path, {"config_sentence_transformers.json": settings})
    with Reranker(tmp_path, target="native") as reranker:
        assert_close(reranker.score("who", documents), logits)


def test_each_class_refuses_the_model_of_the_other(tmp_path):
    with pytest.raises(ModelError, match="not a cross-encoder"):
        Reranker(embedding_folder(tmp_path / "a"))
    with pytest.raises(ModelError, match="gives no embeddings"):
        Embedder(encoders.reranking_folder(tmp_path / "b"), "mean")
