"""A stream on a model that is compiled in this process."""

import numpy as np

from onnxkiln.base.runner import Request
from onnxkiln.base.signature import Signature
from onnxkiln.base.specs import LONGEST_AXIS
from onnxkiln.graph.analysis.appends import state_layout
from onnxkiln.graph.conventions import usual_pairs
from onnxkiln.graph.io.read import read_model
from onnxkiln.graph.signature import input_specs, output_specs
from onnxkiln.runtime.state import State
from tests.support.native import Native


class Stepper:
    """Takes steps by the in-place entry point alone, unless it is told otherwise."""

    def __init__(self, model, precision="f32", max_rewind=None):
        graph, self.native = read_model(model), Native(model, precision=precision)
        inputs, outputs = input_specs(graph), output_specs(graph)
        layout = state_layout(graph)
        pairs, self.in_place = (
            usual_pairs(inputs, outputs, layout.appends),
            self.native.compilation.in_place,
        )
        stream = self.native.program.open_stream(inputs, outputs, pairs, layout, self.in_place)
        if max_rewind is not None:
            stream.limit_rewind(max_rewind)
        self.state = State(Signature(inputs, outputs), pairs, layout, stream)
        self.outputs = [spec.name for spec in outputs if spec.name not in pairs]

    def step(self, inputs, rows=LONGEST_AXIS, in_place=True):
        given = Request({name: np.array(x, order="C") for name, x in inputs.items()}, self.outputs)
        request = self.state.request(given, rows, may_append=in_place)
        assert request.in_place == in_place
        return self.state.commit(request, self.native.program.run(request, 2))
