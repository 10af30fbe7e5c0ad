"""Our own uses of ONNX Runtime."""

from tests.support.models import save
from tests.support.sessions import lookup_model, python


def test_replacing_the_session_class_does_not_affect_our_own_sessions(tmp_path):
    code = """
        import sys, onnxruntime, onnxkiln
        from tests.support.sessions import lookup_inputs

        onnxruntime.InferenceSession = None
        with onnxkiln.load(sys.argv[1], target="ort") as session:
            print(*session.run(lookup_inputs()), onnxkiln.verify(sys.argv[1], sys.argv[1]).passed)
    """
    assert python(code, save(lookup_model(), tmp_path)) == "tokens pooled echo True\n"
