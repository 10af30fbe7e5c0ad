"""What `load` takes, and when the cache hits."""

import json
import os
import shutil
import threading
from pathlib import Path

import onnx
import pytest

import onnxkiln
from onnxkiln import Cancelled, InputError, KilnError, ModelError
from onnxkiln.base.cpu import host_cpu
from onnxkiln.cli.app import status_of
from onnxkiln.runtime.lookup import caching, listing
from onnxkiln.runtime.lookup.hub import HubPath
from onnxkiln.store.digests import StatCache
from tests.support.models import MINILM, minilm_path, normal, save
from tests.support.preparing import (
    X,
    assert_dense,
    dense,
    entries,
    output_of,
    record_children,
    save_external,
    start_python,
)

LEAST_CPU = "x86-64-v3" if "x86" in host_cpu().triple else "armv8-a"
FOREIGN_CPU = "armv8-a" if LEAST_CPU == "x86-64-v3" else "x86-64-v3"


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    """A folder with a model that has external data, and a cache in which it is prepared."""
    folder = tmp_path_factory.mktemp("filled")
    model = save_external(dense(), folder / "model.onnx")
    onnxkiln.prepare(model, target="native", cpu=LEAST_CPU, cache_dir=folder / "cache")
    return folder


@pytest.fixture
def model(filled, tmp_path, empty_cache):
    """A copy of both, in another place."""
    shutil.copytree(filled, tmp_path, dirs_exist_ok=True)
    return tmp_path / "model.onnx"


def load_warm(model, **options):
    return onnxkiln.load(model, **{"target": "native", "prepare": False, **options})


def test_the_same_content_under_another_path_hits_and_so_does_a_lesser_cpu(model, tmp_path):
    links = tmp_path / "spaces and é"
    links.mkdir()
    for name in ("model.onnx", "weights.bin"):
        (links / name).symlink_to(tmp_path / name)
    shares = []
    with load_warm(links / "model.onnx", threads=1, progress=shares.append) as session:
        assert_dense(session)
        assert session.report.check.status == "passed"
    assert shares == [1.0]


def test_bytes_a_proto_and_a_path_are_one_model(tmp_path, monkeypatch):
    with onnxkiln.load(dense(), target="native") as session:
        assert_dense(session)
        assert (session.constant("w") == normal(32, 48)).all()
    for same in (dense().SerializeToString(), str(save(dense(), tmp_path))):
        with load_warm(same) as session:
            assert_dense(session)


def test_changed_external_weights_miss_even_with_the_old_time(model):
    load_warm(model).close()
    weights = model.with_name("weights.bin")
    before = weights.stat()
    weights.write_bytes(normal(32, 48, seed=1).tobytes())
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(ModelError, match=r"prepare=False .* the model's content is different\."):
        load_warm(model)


@pytest.mark.parametrize(
    ("options", "difference"),
    [
        ({"target": "auto"}, "target is 'native', not 'auto'"),
        ({"precision": "bf16"}, "precision is 'f32', not 'bf16'"),
        ({"shapes": {"x": (3, 32)}}, "shapes is {}, not {'x': [3, 32]}"),
        ({"samples": [{"x": X}]}, "there are no samples"),
        ({"tolerance": 0.5}, "tolerance is None, not 0.5"),
        ({"skip": ["fold_constants"]}, "skip is [], not ['fold_constants']"),
    ],
)
def test_a_changed_option_misses_and_is_named(model, options, difference):
    with pytest.raises(ModelError, match="not prepared") as miss:
        load_warm(model, **options)
    assert f"In the nearest entry, {difference}." in str(miss.value)


def test_a_miss_names_another_cpu_or_an_unknown_model(model):
    with pytest.raises(ModelError, match=f"the cpu name is '{LEAST_CPU}', not '{FOREIGN_CPU}'"):
        onnxkiln.prepare(model, target="native", cpu=FOREIGN_CPU, prepare=False)
    with pytest.raises(ModelError, match="has no entry for this model"):
        load_warm(dense(5))


@pytest.mark.parametrize(
    ("part", "newer", "words"),
    [
        ("code_digest", "newer", "another release"),
        ("library_versions", ["llvmlite-9.dist-info"], r"libraries are .*, not llvmlite-9\."),
    ],
)
def test_an_upgrade_misses(model, monkeypatch, part, newer, words):
    for module in (caching, listing):
        monkeypatch.setattr(module, part, lambda: newer)
    with pytest.raises(ModelError, match=f"not prepared .*{words}"):
        load_warm(model)


def test_the_key_knows_the_installed_libraries():
    import llvmlite
    import onnxruntime

    for library in (llvmlite, onnxruntime):
        assert f"{library.__name__}-{library.__version__}.dist-info" in caching.library_versions()


def test_a_warm_start_imports_nothing_heavy_and_reads_no_source(model):
    load_warm(model).close()
    code = """
        import json, sys, numpy, onnxkiln
        opened = []
        sys.addaudithook(lambda event, args: event == "open" and opened.append(str(args[0])))
        with onnxkiln.load(sys.argv[1], target="native", prepare=False) as session:
            session.run({"x": numpy.ones((1, 32), numpy.float32)})
        print(json.dumps([list(sys.modules), opened]))
    """
    output_of(start_python(code, model))  # By now the files are old enough to be remembered.
    modules, opened = json.loads(output_of(start_python(code, model)))
    heavy = {"onnx", "onnx_ir", "onnxruntime", "filelock", "huggingface_hub", "asyncio", "rich"}
    assert heavy.isdisjoint(modules)
    assert not {str(model), str(model.with_name("weights.bin"))} & set(opened)


def test_a_filled_cache_needs_no_write_access(model, empty_cache, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)
    for part in ("notes", "locks", "building"):  # Root could write them whatever their mode.
        shutil.rmtree(empty_cache / part)
    before = sorted(empty_cache.rglob("*"))
    with onnxkiln.load(model, target="native") as session:
        assert_dense(session)
    assert sorted(empty_cache.rglob("*")) == before


@pytest.mark.slow
def test_with_no_writable_cache_loading_works_and_warns_once(model):
    nowhere = model / "cache"
    with pytest.warns(RuntimeWarning, match="not writable") as caught:
        for _ in range(2):
            with onnxkiln.load(model, target="native", cache_dir=nowhere) as session:
                assert_dense(session)
    assert [warning.filename for warning in caught] == [__file__]
    with pytest.raises(KilnError, match="not writable"):
        onnxkiln.prepare(dense(9), cache_dir=nowhere)


@pytest.mark.parametrize("name", ["record", "held", "prepared/program"])
def test_a_damaged_entry_is_never_used(model, empty_cache, name):
    (entries(empty_cache)[0] / name).unlink()
    with pytest.raises(ModelError, match="not prepared"):
        load_warm(model)


def test_a_damaged_entry_is_rebuilt(model, empty_cache):
    program = entries(empty_cache)[0] / "prepared/program"
    os.truncate(program, program.stat().st_size // 2)
    with onnxkiln.load(model, target="native") as session:
        assert_dense(session)
    assert len(entries(empty_cache)) == 1
    assert not program.exists()


@pytest.mark.slow
def test_the_size_limit_evicts_the_older_model(model, empty_cache, monkeypatch):
    monkeypatch.setenv("ONNXKILN_CACHE_LIMIT", "1")
    (older,) = entries(empty_cache)
    with onnxkiln.load(dense(1), target="native") as session:
        assert_dense(session, 1)
    assert len(entries(empty_cache)) == 1
    assert not older.exists()


def test_the_cache_commands_are_safe_while_a_session_is_open(model, empty_cache, capsys):
    def command(*words):
        assert status_of(["cache", *words, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    (listed,) = command("list")["entries"]
    assert (listed["target"], listed["cpu"], listed["check"]) == ("native", LEAST_CPU, "passed")
    assert status_of(["cache", "list"]) == 0
    assert "model.onnx" in capsys.readouterr().out
    with load_warm(model) as session:
        assert command("prune", "--max-size", "0")["removed"] == []
        assert len(command("clear")["removed"]) == 1
        assert command("list")["entries"] == []
        assert_dense(session)
    assert entries(empty_cache) == []


def test_the_prepare_command_shows_the_check(model, capsys):
    assert status_of(["prepare", str(model), "--target", "native"]) == 0
    assert "passed" in capsys.readouterr().out
    assert status_of(["prepare", str(model), "--target", "native", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["check"]["status"] == "passed"


def test_the_source_of_a_session_must_still_be_the_same(model):
    with load_warm(model) as session:
        save_external(dense(1), model)
        assert_dense(session)
        with pytest.raises(ModelError, match="has changed"):
            session.constant("w")


def test_a_set_cancel_starts_nothing(monkeypatch):
    children, cancel = record_children(monkeypatch), threading.Event()
    cancel.set()
    with pytest.raises(Cancelled):
        onnxkiln.load(dense(7), cancel=cancel)
    assert children == []


def test_what_is_no_model_is_named(tmp_path):
    for model, words in ((tmp_path / "no.onnx", "does not exist"), (tmp_path, "is a folder")):
        with pytest.raises(ModelError, match=words):
            onnxkiln.load(model)
    with pytest.raises(InputError, match="not int"):
        onnxkiln.load(3)
    with pytest.raises(InputError, match="threads"):
        onnxkiln.load(dense(), threads=0)


def test_external_data_must_be_there_and_inside(model):
    proto = onnx.load(model, load_external_data=False)
    with pytest.raises(ModelError, match="Pass the model's path"):
        onnxkiln.load(proto)
    inside = model.with_name("weights.bin")
    cases = {"gone.bin": "missing", str(inside): "refused", f"../{inside.parent.name}/w": "refused"}
    for location, words in cases.items():
        proto.graph.initializer[0].external_data[0].value = location
        model.write_bytes(proto.SerializeToString())
        with pytest.raises(ModelError, match=words):
            onnxkiln.load(model)


def test_a_foreign_cpu_cannot_be_loaded(model):
    with pytest.raises(InputError, match="cannot run on this"):
        onnxkiln.load(model, cpu=FOREIGN_CPU)


@pytest.fixture
def hub(model, tmp_path, monkeypatch):
    """Stands in for Hugging Face's client, and lists what it was asked for."""
    asked = []

    def download(repository, name, *, repo_type, revision, cache_dir):
        asked.append((repository, name, revision))
        folder = Path(cache_dir, f"{repo_type}s--{repository.replace('/', '--')}")
        path = folder / "snapshots/c0ffee" / name
        for each in (path, folder / "refs" / revision):
            each.parent.mkdir(parents=True, exist_ok=True)
        (folder / "refs" / revision).write_text("c0ffee")
        path.symlink_to(model.with_name(path.name).resolve(strict=True))
        return str(path)

    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    return asked


def test_a_hub_model_is_downloaded_once_with_its_data_from_the_same_commit(hub):
    for _ in range(2):
        with load_warm("hf://me/it@refs/pr/1/onnx/model.onnx") as session:
            assert_dense(session)
    assert hub == [
        ("me/it", "onnx/model.onnx", "refs/pr/1"),
        ("me/it", "onnx/weights.bin", "c0ffee"),
    ]


@pytest.mark.parametrize("kind", ["models", "datasets", "spaces"])
def test_a_hub_address_may_name_its_kind_of_repository(hub, tmp_path, kind):
    for _ in range(2):
        with load_warm(f"hf://{kind}/me/it/onnx/model.onnx") as session:
            assert_dense(session)
    assert hub == [("me/it", "onnx/model.onnx", "main"), ("me/it", "onnx/weights.bin", "c0ffee")]
    assert (tmp_path / f"hub/{kind}--me--it").is_dir()


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("https://huggingface.co/me/it/blob/main/onnx/a%20b.onnx", "as hf://me/it/onnx/a b.onnx"),
        ("https://huggingface.co/me/it/resolve/v1/a.onnx?download=true", "as hf://me/it@v1/a.onnx"),
        ("https://huggingface.co/datasets/me/it/tree/main", "as hf://datasets/me/it"),
        ("https://example.com/a.onnx", "Download the model, and name its file"),
        ("me/it", "write hf://owner/repo/path/model.onnx"),
        ("here/a.onnx", "here/a.onnx does not exist"),
    ],
)
def test_a_model_that_was_meant_to_be_downloaded_gets_advice(name, advice, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").mkdir()
    with pytest.raises(ModelError) as raised:
        onnxkiln.load(name)
    assert str(raised.value).endswith(advice)


def test_a_bad_hub_address_is_named(hub):
    for address in ("hf://me/it", "hf://models/me/it", "hf://me/it/../model.onnx"):
        with pytest.raises(ModelError, match="not of the form"):
            onnxkiln.load(address)
    with pytest.raises(ModelError, match=r"cannot download no\.onnx from me/it@main"):
        onnxkiln.load("hf://me/it/no.onnx")


def test_a_hub_model_is_found_again_without_the_client_until_its_revision_moves(hub, tmp_path):
    code = """
        import sys
        from onnxkiln.runtime.lookup.source import identify
        from onnxkiln.store.cache import Cache
        source = identify("hf://me/it/onnx/model.onnx", Cache().stat_cache)
        print(source.paths[0].parents[1].name, "huggingface_hub" in sys.modules)
    """
    load_warm("hf://me/it/onnx/model.onnx").close()
    assert output_of(start_python(code, HF_HUB_OFFLINE="1")) == "c0ffee False"
    repository = tmp_path / "hub/models--me--it"
    shutil.copytree(repository / "snapshots/c0ffee", repository / "snapshots/decade")
    (repository / "refs/main").write_text("decade")
    assert output_of(start_python(code, HF_HUB_OFFLINE="1")) == "decade True"


@pytest.mark.slow
def test_a_real_download_is_the_clients_own_file():
    assert HubPath.parse(MINILM, StatCache(None)).fetch().samefile(minilm_path())


def test_precisions_may_be_spelled_with_fp(model, capsys):
    load_warm(model, precision="fp32").close()
    assert status_of(["prepare", str(model), "--target", "native", "--precision", "fp32"]) == 0
    with pytest.raises(ModelError, match="precision is 'f32', not 'f16'"):
        load_warm(model, precision="fp16")


def test_preparing_several_models_goes_on_after_one_that_fails(model, capsys):
    models = [str(model), "absent.onnx", str(shutil.copy(model, model.with_name("copy.onnx")))]
    assert status_of(["prepare", *models, "--target", "native", "--json"]) == 1
    out, err = capsys.readouterr()
    assert [each.get("target") for each in json.loads(out)] == ["native", None, "native"]
    assert "1 of 3 models failed: absent.onnx" in err
    assert status_of(["prepare", *models[::2], "--target", "native"]) == 0
    assert capsys.readouterr().out.count("passed") == 2
    assert status_of(["prepare", *models[::2], "-o", "both.kiln"]) == 2


@pytest.mark.parametrize("named_by", ["content", "a path that has gone"])
def test_one_model_can_be_removed_from_the_cache(model, filled, empty_cache, named_by, capsys):
    other = save(dense(5), model.parent, "other.onnx")
    assert status_of(["cache", "remove", str(other)]) == 0
    assert status_of(["cache", "remove", "mistyped.onnx"]) == 1
    assert len(entries(empty_cache)) == 1
    first = filled / "model.onnx"
    first.rename(filled / "away")
    try:
        assert status_of(["cache", "remove", str(model if named_by == "content" else first)]) == 0
    finally:
        (filled / "away").rename(first)
    assert "Removed 1 entry" in capsys.readouterr().out and entries(empty_cache) == []
