"""A pickled session loads its model again."""

import pickle
from pathlib import Path

import pytest

import onnxkiln
from tests.support.models import save
from tests.support.preparing import assert_dense, dense
from tests.support.sessions import python


@pytest.mark.parametrize("in_memory", [False, True])
def test_it_loads_in_another_process_and_folder(tmp_path, monkeypatch, in_memory):
    code = """
        import pickle, sys
        from tests.support.preparing import assert_dense
        with pickle.load(open(sys.argv[1], "rb")) as session:
            assert_dense(session)
            print(session.target, session.threads)
    """
    monkeypatch.chdir(tmp_path)
    model = dense() if in_memory else save(dense(), tmp_path).name
    with onnxkiln.load(model, target="native") as session:
        session.threads = 3
        pickled = pickle.dumps(session)
    assert (len(pickled) > 32 * 48 * 4) == in_memory
    Path("pickled").write_bytes(pickled)
    assert python(code, tmp_path / "pickled") == "native 3\n"


def test_a_copy_is_closed_apart_and_a_changed_file_is_refused(tmp_path):
    with onnxkiln.load(save(dense(), tmp_path), target="native") as session:
        pickled = pickle.dumps(session)
        copy = pickle.loads(pickled)
    with copy:
        assert_dense(copy)
    with pytest.raises(onnxkiln.KilnError, match="closed"):
        pickle.dumps(session)
    save(dense(1), tmp_path)
    with pytest.raises(onnxkiln.ModelError, match="has changed"):
        pickle.loads(pickled)
