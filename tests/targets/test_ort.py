"""The ort target on the CPU."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxkiln
from onnxkiln import InputError, ModelError, UnsupportedError
from onnxkiln.base.options import Options
from onnxkiln.base.ort import plain_message
from onnxkiln.base.runner import Request
from onnxkiln.store.files import FolderFiles
from onnxkiln.targets import ort
from onnxkiln.targets.job import Job
from onnxkiln.targets.ort.alignment import nested_graphs
from onnxkiln.targets.ort.opening import open_session
from tests.support.models import assert_close, build, normal, ort_answer, save
from tests.support.sessions import lookup_answer, lookup_inputs, lookup_model, python


def branching_model():
    """Weights of odd lengths, large and small, in the main graph and in a branch."""
    model = build(
        """(float[N,601] x, bool wide) => (float[N,35] y) {
            shifted = Add(x, odd)
            hidden = MatMul(shifted, large)
            y = If(wide) <
                then_branch = a () => (float[N,35] p) { p = MatMul(hidden, outer) },
                else_branch = b () => (float[N,35] q) { q = MatMul(hidden, inner) }>
        }""",
        {"odd": normal(601), "large": normal(601, 503), "outer": normal(503, 35, seed=1)},
    )
    inner = onnx.numpy_helper.from_array(normal(503, 35, seed=2), "inner")
    model.graph.node[-1].attribute[1].g.initializer.append(inner)
    return model


def regions(model):
    for graph in nested_graphs(model.graph):
        for tensor in graph.initializer:
            entries = {entry.key: entry.value for entry in tensor.external_data}
            if entries:
                yield tensor.name, False, int(entries["offset"]), int(entries["length"])
            for key in (key for key in entries if key.startswith("prepacked")):
                for region in entries[key].split("|")[1:]:
                    yield tensor.name, True, *map(int, region.split(";")[:2])


def test_weights_are_prepacked_aligned_and_mapped_in_subgraphs_too(empty_cache):
    model = branching_model()
    with onnxkiln.load(model, target="ort") as session:
        for wide in (True, False):
            inputs = {"x": normal(5, 601), "wide": np.array(wide)}
            assert_close(session.run(inputs), ort_answer(model, inputs))
        kernels = session.profile(inputs, runs=1).kernels
        mappings = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    assert [kernel.operator for kernel in kernels].count("MatMul") == 2

    [prepared] = (path.with_name("model.onnx") for path in empty_cache.rglob("graph_info.json"))
    found = list(regions(onnx.load(prepared, load_external_data=False)))
    assert {name for name, packed, _, _ in found if packed} == {"large", "outer", "inner"}
    assert all(offset % (4096 if length >= 4096 else 64) == 0 for _, _, offset, length in found)
    mapped = []
    for addresses, _, offset, *_, file in mappings:
        if file == f"{prepared}.data":
            low, high = (int(address, 16) for address in addresses.split("-"))
            mapped += range(int(offset, 16), int(offset, 16) + high - low, 4096)
    assert all(offset in mapped for _, packed, offset, _ in found if packed)


def test_a_forked_child_runs_and_ends_whether_or_not_it_uses_the_session(tmp_path):
    code = """
        import os, signal, sys, numpy as np, onnxkiln
        session = onnxkiln.load(sys.argv[1], target="ort", threads=2)
        inputs = {"ids": np.ones((8, 200), np.int64), "mask": np.ones((8, 200), np.float32)}
        expected = session.run(inputs)["pooled"]
        for runs in (0, 3):
            if (child := os.fork()) == 0:
                signal.alarm(60)
                right = all((session.run(inputs)["pooled"] == expected).all() for _ in range(runs))
                session.close()
                sys.exit(not right)
            print(os.waitpid(child, 0)[1])
        print((session.run(inputs)["pooled"] == expected).all(), "onnx" in sys.modules)
        session.close()
    """
    path = save(lookup_model(), tmp_path)
    onnxkiln.prepare(path, target="ort")
    assert python(code, path).split() == ["0", "0", "True", "False"]


def test_a_forked_child_may_collect_a_session_that_the_check_left_behind(tmp_path):
    code = """
        import gc, os, signal, sys, time
        from pathlib import Path
        from onnxkiln.base.ort import unoptimized_session
        gc.disable()
        cycle = [unoptimized_session(Path(sys.argv[1]), threads=2)]
        cycle.append(cycle)
        del cycle
        time.sleep(0.2)  # Its threads go to sleep.
        if (child := os.fork()) == 0:
            signal.alarm(10)
            gc.collect()
            os._exit(0)
        print(os.waitpid(child, 0)[1])
    """
    assert python(code, save(lookup_model(), tmp_path)).split() == ["0"]


def test_what_is_packed_fits_only_its_cpu_and_what_is_for_a_named_cpu_fits_any():
    here, named = ort.facts(Options()), ort.facts(Options(cpu="x86-64-v3"))
    elsewhere = {**here, "cpu": "x86_64 avx avx2"}
    assert ort.fits(here, here) and ort.fits(named, here) and ort.fits(named, elsewhere)
    assert not ort.fits(elsewhere, here) and not ort.fits(here, named)
    assert not ort.fits(named, {**here, "onnxruntime": "0.1"})


def test_a_model_that_only_the_optimizer_refuses_still_runs(tmp_path, monkeypatch):
    def refuse_to_optimize(model, options):
        if options.graph_optimization_level.name != "ORT_DISABLE_ALL":
            raise ModelError("a fusion failed")
        return open_session(model, options)

    monkeypatch.setattr("onnxkiln.targets.ort.build.open_session", refuse_to_optimize)
    job, folder = Job(save(lookup_model(), tmp_path), Options(), lambda _: None), tmp_path / "built"
    folder.mkdir()
    built = ort.prepare(job, folder)
    assert "a fusion failed" in built.warnings[0]
    runner = ort.open_runner(FolderFiles(folder), built.details, job.options, 1)
    assert_close(runner.run(Request(lookup_inputs()), 1), lookup_answer(lookup_inputs()))


def test_without_weights_a_model_that_both_attempts_refuse_gets_their_reason(tmp_path, monkeypatch):
    def refuse(model, options):
        raise ModelError("it is refused")

    monkeypatch.setattr("onnxkiln.targets.ort.build.open_session", refuse)
    model = build("(float[N] x) => (float[N] y) { y = Relu(x) }")
    (folder := tmp_path / "built").mkdir()
    with pytest.raises(ModelError, match="it is refused"):
        ort.prepare(Job(save(model, tmp_path), Options(), lambda _: None), folder)


def test_messages_lose_their_codes_and_cpp_signatures():
    error = RuntimeError(
        "[ONNXRuntimeError] : 1 : FAIL : /src/core/ops.h:583 void "
        "onnxruntime::Iterator::Append(ptrdiff_t, std::function<int()>) axis == 1 was false. \n"
    )
    assert plain_message(error) == "axis == 1 was false."


@pytest.mark.slow
def test_a_named_cpu_pinned_shapes_and_an_impossible_precision():
    shapes = {"ids": (2, None)}
    with pytest.warns(RuntimeWarning, match="staying in float32 instead of f16"):
        session = onnxkiln.load(
            lookup_model(), target="ort", cpu="x86-64-v3", shapes=shapes, precision="f16"
        )
    with session:
        assert session.report.precision == "f32"
        assert [spec.shape for spec in session.inputs] == [(2, "length"), (2, "length")]
        assert_close(session.run(lookup_inputs()), lookup_answer(lookup_inputs()))


@pytest.mark.slow
def test_a_failure_names_the_node_and_its_computed_shapes():
    model = build(
        """(float[N,2,W] x, float[N,3,V] z) => (float[N,3,?] y) {
            [stride] halved = Conv<strides = [2]>(x, w)
            [join] y = Add(halved, z)
        }""",
        {"w": normal(3, 2, 3)},
    )
    sample = {"x": normal(1, 2, 9), "z": normal(1, 3, 4)}
    expected = r'node "join" \(Add\) .* shapes \(1, 3, 5\), \(1, 3, 4\).* "x" \(1, 2, 11\)'
    with onnxkiln.load(model, target="ort", samples=[sample]) as session:
        with pytest.raises(InputError, match=expected):
            session.run(sample | {"x": normal(1, 2, 11)})
        assert_close(session.run(sample), ort_answer(model, sample))


@pytest.mark.slow
def test_an_unknown_operator_is_unsupported():
    text = "(float[2] x) => (float[2] y) { y = my.domain.Mystery(x) }"
    with pytest.raises(UnsupportedError, match="Mystery"):
        onnxkiln.load(build(text, domains={"my.domain": 1}), target="ort")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*not checked")
@pytest.mark.parametrize("target", ["ort", "native"])
def test_strings_sequences_and_maps_pass_through(target):
    model = build(
        """(string[N] words, seq(float[2]) rows, map(string, float) counts)
        => (string[N] same, seq(float[2]) more, seq(map(int64, float)) scores) {
            same = Identity(words)
            more = SequenceInsert(rows, extra)
            dense = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(counts)
            scores = ai.onnx.ml.ZipMap<classlabels_int64s = [7, 8]>(dense)
        }""",
        {"extra": [5.0, 6.0]},
        domains={"ai.onnx.ml": 2},
    )
    inputs = {"words": np.array(["née", "b"]), "rows": [np.float32([1, 2])], "counts": {"b": 3.0}}
    with onnxkiln.load(model, target=target) as session:
        same, more, scores = session.run(inputs).values()
        with pytest.raises(InputError):
            session.run(inputs | {"rows": [np.int32([1, 2])]})
    assert same.tolist() == ["née", "b"]
    assert [row.tolist() for row in more] == [[1, 2], [5, 6]]
    assert scores == [{7: 0.0, 8: 3.0}]
    types = [it.type for it in onnxkiln.InferenceSession(model.SerializeToString()).get_inputs()]
    assert types == ["tensor(string)", "seq(tensor(float))", "map(string,tensor(float))"]


@pytest.mark.slow
def test_folding_does_not_bloat_the_entry(empty_cache):
    model = build(
        """(float[1] x) => (float[2048,2048] y) {
            ones = ConstantOfShape<value = float[1] {1}>(size)
            y = Add(ones, x)
        }""",
        {"size": [2048, 2048]},
    )
    assert onnxkiln.prepare(model, target="ort").check.status == "passed"
    assert sum(path.stat().st_size for path in empty_cache.rglob("*") if path.is_file()) < 2**17


def test_a_bad_index_is_not_blamed_on_an_input_that_only_gives_its_size():
    model = build(
        """(float[N,M] x, int64[K] ids) => (float[K] y) {
            count = Size(x)
            places = Add(ids, count)
            y = Gather(table, places)
        }""",
        {"table": normal(50)},
    )
    sample = {"x": normal(2, 3), "ids": np.array([1])}
    with (
        onnxkiln.load(model, target="ort", samples=[sample]) as session,
        pytest.raises(InputError, match=r'^input "ids" \(values from 99 to 99\) leads to'),
    ):
        session.run(sample | {"ids": np.array([99])})
