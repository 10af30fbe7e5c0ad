"""Takes a model's merged inputs under their original names, and stacks them for each run.

A request borrows a buffer only while it runs, so no two requests ever share one.
"""

import math
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnxkiln.base.errors import InputError, KilnError, ModelError
from onnxkiln.base.merged import METADATA_KEY, Groups, decode_mapping
from onnxkiln.base.report import StepTime
from onnxkiln.base.runner import Request, Runner
from onnxkiln.base.signature import Signature
from onnxkiln.base.specs import Array, TensorSpec

_SPARE_BUFFERS = 8
_MOST_SIGNATURES = 64


class MergedSignature(Signature):
    """Takes each group by its members or as one stacked array. `inputs` lists the members."""

    def __init__(
        self,
        metadata: Mapping[str, str],
        inputs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec],
    ) -> None:
        self.groups, order = decode_mapping(metadata)
        self._own = {spec.name: spec for spec in inputs}
        for name, members in self.groups.items():
            shape = self._own[name].shape if name in self._own else None
            if not shape or shape[0] != len(members) or not self._own.keys().isdisjoint(members):
                raise ModelError(
                    f'the metadata "{METADATA_KEY}" does not fit the input "{name}". '
                    "Merge the inputs again."
                )
        places = {name: place for place, name in enumerate(order)}
        specs = sorted(self._specs(()), key=lambda spec: places.get(spec.name, len(places)))
        super().__init__(specs, outputs)
        self._partly_stacked: dict[tuple[str, ...], Signature] = {}

    def check_inputs(self, given: Mapping[str, Any]) -> dict[str, Array]:
        stacked = tuple(n for n in self.groups if n in given) if isinstance(given, Mapping) else ()
        if not stacked:
            return super().check_inputs(given)
        signature = self._partly_stacked.get(stacked)
        if signature is None:
            if len(self._partly_stacked) >= _MOST_SIGNATURES:
                self._partly_stacked.clear()
            signature = self._partly_stacked[stacked] = Signature(self._specs(stacked), ())
        if len(given) > len(signature.inputs):
            for name in stacked:
                for member in given.keys() & self.groups[name]:
                    raise InputError(f'input "{member}" is given twice: alone, and in "{name}"')
        return signature.check_inputs(given)

    def _specs(self, stacked: Collection[str]) -> list[TensorSpec]:
        specs = []
        for name, spec in self._own.items():
            if name in stacked or name not in self.groups:
                specs.append(spec)
                continue
            # Naming every free axis makes the check hold the members to one shape.
            axes = enumerate((spec.shape or ())[1:])
            shape = tuple(f"axis {i} of {name}" if size is None else size for i, size in axes)
            specs += [TensorSpec(member, spec.dtype, shape) for member in self.groups[name]]
        return specs


class PackingRunner:
    """A runner that takes what a `MergedSignature` has checked."""

    def __init__(self, runner: Runner, groups: Groups) -> None:
        self._runner, self._groups = runner, groups
        self._members = {member for members in groups.values() for member in members}
        # Taking from a deque and giving back are atomic, so there is no lock for a fork to strand.
        self._spare: dict[str, deque[Array]] = {
            name: deque(maxlen=_SPARE_BUFFERS) for name in groups
        }

    def run(self, request: Request, threads: int) -> dict[str, Array]:
        lent: list[tuple[str, Array]] = []
        answer = self._runner.run(self._packed(request, lent), threads)
        self._take_back(lent)
        return answer

    def run_many(
        self, requests: Sequence[Request], threads: int
    ) -> list[dict[str, Array] | KilnError]:
        lent: list[tuple[str, Array]] = []
        answers = self._runner.run_many([self._packed(each, lent) for each in requests], threads)
        self._take_back(lent)
        return answers

    def profile(self, request: Request, threads: int) -> list[StepTime]:
        return self._runner.profile(self._packed(request, []), threads)

    def close(self) -> None:
        for spare in self._spare.values():
            spare.clear()
        self._runner.close()

    def _packed(self, request: Request, lent: list[tuple[str, Array]]) -> Request:
        given = request.inputs
        inputs = {name: given[name] for name in given.keys() - self._members}
        for name, members in self._groups.items():
            if name in inputs:
                continue
            arrays = list(map(given.__getitem__, members))
            shape = (len(arrays), *arrays[0].shape)
            size = math.prod(shape)
            buffer = self._lend(name, size, arrays[0])
            lent.append((name, buffer))
            stacked = inputs[name] = buffer[:size].reshape(shape)
            if len(shape) == 1:
                stacked[:] = arrays
            elif size:  # One call copies them all, which numpy.stack does not manage.
                np.concatenate(arrays, out=stacked.reshape(-1, *shape[2:]))
        return replace(request, inputs=inputs)

    def _lend(self, name: str, size: int, like: Array) -> Array:
        try:
            buffer = self._spare[name].pop()
        except IndexError:
            return np.empty(size, like.dtype)
        return buffer if size <= buffer.size <= 16 * size + 4096 else np.empty(size, like.dtype)

    def _take_back(self, lent: Sequence[tuple[str, Array]]) -> None:
        for name, buffer in lent:
            self._spare[name].append(buffer)
