"""What a graph says about a decoder, and about its state."""

import pytest

from onnxkiln.base.decoder import InputRole
from onnxkiln.base.specs import LONGEST_AXIS
from onnxkiln.graph.analysis.appends import find_windows, state_layout
from onnxkiln.graph.analysis.decoder import describe_decoder, scores_its_vocabulary
from onnxkiln.graph.io.read import read_model
from onnxkiln.graph.passes.pipeline import clean_up
from onnxkiln.graph.signature import pin_shapes
from tests.support import decoders
from tests.support.long_decoders import BY_IF, BY_WHERE, HEAD, ONE_TABLE, rotary_decoder
from tests.support.models import build


def described(model):
    """The check reads the source, and the manifest holds what the cleaned graph says."""
    graph = read_model(model)
    source = describe_decoder(graph)
    clean_up(graph, portable=False)
    assert describe_decoder(graph) == source
    return source


@pytest.mark.parametrize("spelling", decoders.SPELLINGS)
def test_an_ordinary_decoder_does_not_depend_on_its_length(spelling):
    decoder = described(decoders.decoder(spelling))
    assert [*decoder.roles.values()] == [InputRole.TOKENS, InputRole.MASK, InputRole.POSITIONS]
    assert (decoder.logits, decoder.vocabulary) == ("logits", decoders.VOCABULARY)
    assert decoder.state == {f"present.{s}": f"past_key_values.{s}" for s in decoders.SLOTS}
    assert (decoder.length_limits, decoder.longest_chunked) == ((), LONGEST_AXIS)


def test_tokens_and_a_mask_are_known_by_their_use():
    model = decoders.decoder()
    other = {"input_ids": "text", "attention_mask": "seen"}
    for value in model.graph.input:
        value.name = other.get(value.name, value.name)
    for node in model.graph.node:
        node.input[:] = [other.get(name, name) for name in node.input]
    roles = described(model).roles
    assert (roles["text"], roles["seen"]) == (InputRole.TOKENS, InputRole.MASK)


def test_a_language_model_scores_the_words_that_it_takes():
    assert scores_its_vocabulary(read_model(decoders.decoder_without_past()))
    assert not scores_its_vocabulary(read_model(decoders.encoder()))


LAST_POSITION = """begin = Sub(total, new)
    places = Range(begin, total, one)
    latest = ReduceMax<keepdims = 0>(places)"""


@pytest.mark.parametrize(
    ("tables", "limit"),
    [
        (BY_IF, 300),
        (f"is_far = GreaterOrEqual(total, limit) {BY_WHERE}", 299),
        (f"is_near = Less(last, limit)  is_far = Not(is_near) {BY_WHERE}", 300),
        (f"real = Cast<to = 1>(total)  is_far = Less(real_limit, real) {BY_WHERE}", 300),
        (f"over = Sub(total, limit)  is_far = Greater(over, one) {BY_WHERE}", 301),
        (f"{LAST_POSITION} is_far = Greater(latest, limit) {BY_WHERE}", 301),
    ],
    ids=["if", "where", "the mask's sum", "floats", "an offset", "positions"],
)
def test_the_length_at_which_a_table_changes_is_found(tables, limit):
    decoder = described(rotary_decoder(tables))
    assert (decoder.length_limits, decoder.longest_chunked) == ((limit,), LONGEST_AXIS)


@pytest.mark.parametrize(
    "tables",
    [
        f"is_far = Greater(new, limit) {BY_WHERE}",
        """longer = Max(total, limit)
        real = Cast<to = 1>(longer)
        stretch = Div(real_limit, real)
        cos = Mul(near_cos, stretch)
        sin = Mul(near_sin, stretch)""",
    ],
    ids=["by the step's length", "dynamic scaling"],
)
def test_no_chunks_beyond_the_length_from_which_each_step_has_its_own_table(tables):
    decoder = described(rotary_decoder(tables))
    assert (decoder.length_limits, decoder.longest_chunked) == ((), 300)


def test_a_head_size_behind_a_split_and_the_capacity_of_a_window_are_derived():
    growing = state_layout(read_model(rotary_decoder()))
    assert len(growing.appends) == 4
    assert [*growing.sizes.values()] == [[None, None, None, HEAD]] * 4
    attributes = ", local_window_size = 8, sliding_window_cache = 1"
    windowed = state_layout(read_model(rotary_decoder(ONE_TABLE, attributes)))
    assert not windowed.appends
    assert [*windowed.sizes.values()] == [[None, None, 8, HEAD]] * 4


def test_a_window_of_a_fixed_capacity_is_still_a_window():
    graph = read_model(rotary_decoder(ONE_TABLE, ", local_window_size=8, sliding_window_cache=1"))
    pin_shapes(graph, {"past.0.key": (None, 2, 12, None)})
    assert [*find_windows(graph).values()] == [8] * 4


def test_a_sample_rate_is_no_token():
    model = build(
        """(float[N] x, int64 rate) => (float[N] y) {
            real = Cast<to = 1>(rate)
            y = Div(x, real)
        }"""
    )
    assert described(model) is None


def test_only_a_merged_decoder_gives_placeholders():
    merged = state_layout(read_model(decoders.merged_decoder()))
    assert merged.placeholders == ("present.0.encoder.key",)
    flushing = build(
        """(float[N] x, bool flush, float[P] past, float[M] rest)
            => (float[T] present, float[K] new_rest) {
            present = Concat<axis = 0>(past, x)
            new_rest = If(flush) <
                then_branch = a () => (float[0] none) { none = Constant<value = float[0] {}>() },
                else_branch = b () => (float[?] all) { all = Concat<axis = 0>(x, rest) }>
        }"""
    )
    assert state_layout(read_model(flushing)).placeholders == ()
