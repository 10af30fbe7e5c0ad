"""The class that Ray Data calls with batches of rows."""

from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np
import pyarrow as pa

from onnxkiln.base.errors import InputError, KilnError, UnsupportedError
from onnxkiln.base.signature import Signature, listed
from onnxkiln.base.specs import Array, TensorSpec
from onnxkiln.runtime.batching.batcher import Batcher
from onnxkiln.runtime.batching.rows import batched_inputs, row_dependence
from onnxkiln.runtime.batching.submission import Answer
from onnxkiln.runtime.loading import load
from onnxkiln.runtime.session import executor_of
from onnxkiln.serving.ray import columns

ERROR = "error"


class ModelActor:
    """Runs a model on each row of a batch. Pass the class itself to `Dataset.map_batches`.

    Columns feed the inputs of the same name, one example a row. The result has the columns in
    `keep` (by default all that are not inputs), one column for each of `outputs` (by default all),
    and "error", which is null unless the row failed. Other options are those of `onnxkiln.load`.
    """

    def __init__(
        self,
        model: Any,
        *,
        keep: Sequence[str] | None = None,
        outputs: Sequence[str] | None = None,
        max_batch: int = 32,
        independent_rows: bool | None = None,
        **options: Any,
    ) -> None:
        self._session = session = load(model, **options)
        self._keep = [keep] if isinstance(keep, str) else keep
        signature = Signature(session.inputs, session.outputs)
        names = signature.outputs if outputs is None else signature.check_outputs(outputs)
        self._outputs = [signature.outputs[name] for name in names]
        self._batcher = Batcher(session, max_batch, independent_rows=independent_rows)
        self._map_keys = executor_of(session).interface.map_keys
        dependent = row_dependence(session, independent_rows)
        self._batched = None if dependent else batched_inputs(session.inputs)[0]

    def __call__(self, batch: object) -> pa.Table:
        table = columns.to_table(batch)
        result = {name: table[name] for name in self._kept(table.schema)}
        specs = [spec for spec in self._session.inputs if spec.name in table.schema.names]
        batched = [spec for spec in specs if self._takes_examples(spec, table[spec.name].type)]
        cells = {
            spec.name: columns.read_cells(table[spec.name], spec, batched=spec in batched)
            for spec in specs
        }
        submitted = [
            self._submit({name: column[row] for name, column in cells.items()})
            for row in range(table.num_rows)
        ]
        stripped = {spec.name for spec in self._outputs if self._gives_examples(spec, batched)}
        answers = [self._answer(each, stripped) for each in submitted]

        for spec in self._outputs:
            outputs = [None if isinstance(each, str) else each[spec.name] for each in answers]
            if spec.name in self._map_keys:
                result[spec.name] = columns.write_maps(outputs, self._map_keys[spec.name])
                continue
            rank = _rank(spec, outputs, stripped=spec.name in stripped)
            result[spec.name] = columns.write_cells(outputs, spec.dtype, rank)
        causes = [answer if isinstance(answer, str) else None for answer in answers]
        return pa.table({**result, ERROR: pa.array(causes, pa.string())})

    def close(self) -> None:
        self._batcher.close()
        self._session.close()

    def needed_columns(self, schema: pa.Schema) -> list[str]:
        """The columns that a call looks at."""
        used = {*self._kept(schema), *(spec.name for spec in self._session.inputs)}
        return [name for name in schema.names if name in used]

    def _kept(self, schema: pa.Schema) -> list[str]:
        """The columns that pass through. This also checks that the columns suit the model."""
        present = schema.names
        for spec in self._session.inputs:
            if spec.name in present:
                columns.check_column(schema.field(spec.name).type, spec)
            elif not spec.optional:
                raise InputError(
                    f'the model takes "{spec.name}", but the columns are {listed(present)}'
                )
        inputs = {spec.name for spec in self._session.inputs}
        kept = (
            [name for name in present if name not in inputs] if self._keep is None else self._keep
        )
        written = [*(spec.name for spec in self._outputs), ERROR]
        if written.count(ERROR) > 1:
            raise UnsupportedError(f'an output is named "{ERROR}", like the column of causes')
        for name in kept:
            if name not in present:
                raise InputError(f'there is no column "{name}" to keep, only {listed(present)}')
            if name in written:
                raise InputError(
                    f'column "{name}" cannot pass through, as the result has its own of that name. '
                    "Name the columns to keep"
                )
        return list(kept)

    def _takes_examples(self, spec: TensorSpec, column_type: pa.DataType) -> bool:
        """Whether an input's first axis counts examples, and a row leaves that axis out."""
        if spec.shape is None:
            return True
        if columns.depth_of(column_type) >= len(spec.shape):
            return False
        if self._batched is not None:
            return spec.name in self._batched
        return spec.shape[0] == 1 or not isinstance(spec.shape[0], int)

    def _gives_examples(self, spec: TensorSpec, batched: Sequence[TensorSpec]) -> bool:
        """Likewise for an output. It ignores the data, so every batch has the same schema."""
        if not batched or spec.shape == ():
            return False
        if self._batched is not None:
            return True
        batch_axes = {1, *(each.shape[0] for each in batched if each.shape)} - {None}
        return spec.shape is not None and spec.shape[0] in batch_axes

    def _submit(self, row: Mapping[str, columns.Cell]) -> Future[Answer] | str:
        for cell in row.values():
            if isinstance(cell, InputError):
                return str(cell)
        return self._batcher.submit(row)

    def _answer(self, submitted: Future[Answer] | str, stripped: Collection[str]) -> Answer | str:
        """One row's outputs, or why it has none."""
        if isinstance(submitted, str):
            return submitted
        try:
            answer = submitted.result()
        except KilnError as error:
            return str(error)
        for spec in self._outputs:
            array = answer[spec.name]
            if spec.name in self._map_keys:
                if len(array) != 1:
                    return f'output "{spec.name}" has {len(array)} maps, which is not one example'
                continue
            if not isinstance(array, np.ndarray):
                raise UnsupportedError(f'output "{spec.name}" is no tensor. Choose other outputs')
            if spec.shape is not None and array.ndim != len(spec.shape):
                return f'output "{spec.name}" has shape {array.shape}, not {spec.shape}'
            if spec.name in stripped:
                if array.shape[:1] != (1,):
                    return f'output "{spec.name}" has shape {array.shape}, which is not one example'
                answer[spec.name] = array[0, ...]
        return answer


def _rank(spec: TensorSpec, outputs: Sequence[Array | None], *, stripped: bool) -> int:
    if spec.shape is not None:
        return len(spec.shape) - stripped
    ranks = {output.ndim for output in outputs if output is not None}
    if len(ranks) > 1:
        raise UnsupportedError(f'the rank of output "{spec.name}" differs from row to row')
    return ranks.pop() if ranks else 0
