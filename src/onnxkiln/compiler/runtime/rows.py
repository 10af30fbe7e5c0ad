"""Runs a padded batch as its rows, each at its own length, and joins the rows' outputs.

It does for an export what `scheduling/padding.py` does for a session on any target, by the same
rules. `engine/row_layout.py` lists the functions that hosts call.
"""

from collections.abc import Iterator

import numpy as np

from onnxkiln.compiler.llvm.code import Code, Function
from onnxkiln.compiler.llvm.isa import Isa
from onnxkiln.compiler.llvm.memory import Memory
from onnxkiln.compiler.llvm.values import Number, Value
from onnxkiln.compiler.runtime.builder import MODEL_HEADER, MODEL_HOST, View, return_if
from onnxkiln.compiler.tensor.expr import FLOAT32, FLOAT64, INT64, UINT8
from onnxkiln.engine import plan
from onnxkiln.engine.abi import TENSOR_DATA, TENSOR_SHAPE, TENSOR_WORDS, RequestWord, Status
from onnxkiln.engine.header import ONNX_TYPES
from onnxkiln.engine.row_layout import READABLE_TYPES

_ROWS_AT_ONCE = 32  # Each row in lockstep needs an arena of its own.

# A batch: these words, the list of frames for `walk`, the joined outputs, and then its rows.
_MODEL, _COUNT, _LENGTH, _STARTED, _JOINED, _ROW_WORDS, _ROWS, _FRAMES = range(8)
_OUTPUTS = _FRAMES + 2 * _ROWS_AT_ONCE
# A row: its frame while it runs, its request, and then a tensor for each input.
_FRAME, _REQUEST = range(2)


def functions(isa: Isa) -> list[tuple[str, Function]]:
    return [
        ("start_rows", _start_rows(isa)),
        ("walk_rows", _walk_rows(isa)),
        ("take_joined", _take_joined(isa)),
        ("finish_rows", _finish_rows(isa)),
        ("zero_hidden", _zero_hidden(isa)),
        ("element", _element(isa)),
        ("row_length", _row_length(isa)),
        ("join_output", _join_output(isa)),
    ]


def _padding(model: Value) -> View:
    return View.of_header(Memory(model)[MODEL_HEADER]).record("padding")


def _shape(tensor: Value) -> Memory:
    return Memory(Memory(tensor)[TENSOR_SHAPE])


def _product(factor: Number, shape: Memory, start: Number, stop: Value) -> Value:
    code = stop.code
    return code.result_of("tensor_bytes", factor, stop - start, shape.at(start).address)


def _read(tensor: Value, spec: View, index: Value) -> Value:
    data = Memory(tensor)[TENSOR_DATA]
    return tensor.code.result_of("element", data, spec["onnx_type"], index).bits_as(FLOAT64)


def _rows(batch: Memory, start: Number, stop: Value) -> Iterator[tuple[Value, Memory]]:
    with stop.code.loop(stop, start) as number:
        yield number, Memory(batch[_ROWS]).at(number * batch[_ROW_WORDS])


def _element(isa: Isa) -> Function:
    """`element(data, ONNX type, index)` gives the bits of that element as a float64."""
    code = Code(isa, 3)
    data, onnx_type, index = code.parameters
    dtypes = {ONNX_TYPES[name]: name for name in READABLE_TYPES}
    for number in code.cases(onnx_type, dtypes):
        if dtypes[number] == "bfloat16":
            bits = Memory(data, np.dtype("uint16"))[index].to(np.dtype("uint32")) << 16
            value = bits.bits_as(FLOAT32)
        else:
            value = Memory(data, np.dtype(dtypes[number]))[index]
        value = value.to(FLOAT32) if dtypes[number] == "float16" else value
        code.leave(value.to(FLOAT64).bits_as(INT64))
    return code.finish(0)


def _row_length(isa: Isa) -> Function:
    """`row_length(model, mask, row)`: a mask that is not ones and then zeros keeps all of a row."""
    code = Code(isa, 3)
    model, mask, row = code.parameters
    padding, length, kept = _padding(model), _shape(mask)[1], code.variable(0)
    with code.loop(length) as position:
        value = _read(mask, padding.item("inputs", padding["mask"]), row * length + position)
        continues = value.equals(1) & kept.get().equals(position)
        return_if(code, ~continues & ~value.equals(0), length)
        kept.set(kept.get() + continues.to(INT64))
    return code.finish((kept.get() > 0).select(kept.get(), length))


def _start_rows(isa: Isa) -> Function:
    code = Code(isa, 2)
    model, inputs = code.parameters[0], Memory(code.parameters[1])
    padding = _padding(model)
    mask = inputs[padding["mask"]]
    return_if(code, mask.equals(0), 0)
    count, length, shortest = _shape(mask)[0], _shape(mask)[1], code.variable(plan.LARGEST_SIZE)
    return_if(code, (length > padding["longest"]) | length.equals(0), 0)
    with code.loop(count) as number:
        shortest.set(shortest.get().min(code.result_of("row_length", model, mask, number)))
    return_if(code, shortest.get() >= length, 0)
    for number, spec in padding.items("inputs"):
        _require_covered(inputs[number], spec, count, length)

    input_count, output_count = padding.count("inputs"), padding.count("outputs")
    request_words = input_count + output_count + len(RequestWord)
    tensor_words = padding["highest_rank"] + TENSOR_WORDS
    row_words = request_words + input_count * tensor_words + _REQUEST
    total = 8 * (output_count + count * row_words + _OUTPUTS)
    batch = Memory(code.result_of("allocate", Memory(model)[MODEL_HOST], total))
    return_if(code, batch.address.equals(0), 0)
    Memory(batch.address, UINT8).clear(total)
    batch[_MODEL], batch[_COUNT], batch[_LENGTH] = model, count, length
    batch[_ROW_WORDS], batch[_ROWS] = row_words, batch.at(output_count + _OUTPUTS).address
    for row_number, row in _rows(batch, 0, count):
        request, kept = row.at(_REQUEST), code.result_of("row_length", model, mask, row_number)
        request[RequestWord.MEMORY_LIMIT] = plan.LARGEST_SIZE
        for number, spec in padding.items("inputs"):
            request[number + len(RequestWord)] = whole = inputs[number]
            with code.when(spec["has_rows"] > 0):
                tensor = request.at(request_words + number * tensor_words)
                shape, rank = tensor.at(TENSOR_WORDS), spec["rank"]
                shape.copy_from(_shape(whole), rank)
                start = row_number * _product(spec["item_size"], shape, 1, rank)
                tensor[TENSOR_DATA] = Memory(whole)[TENSOR_DATA] + start
                tensor[TENSOR_SHAPE], shape[0] = shape.address, 1
                with code.when(spec["has_positions"] > 0):
                    shape[1] = kept
                request[number + len(RequestWord)] = tensor.address
    return code.finish(batch.address)


def _require_covered(tensor: Value, spec: View, count: Value, length: Value) -> None:
    """Return 0 from the function unless the proof covers this input."""
    code = tensor.code
    with code.when(spec["has_rows"] > 0):
        return_if(code, tensor.equals(0), 0)
        return_if(code, ~_shape(tensor)[0].equals(count), 0)
        with code.when(spec["has_positions"] > 0):
            return_if(code, ~_shape(tensor)[1].equals(length), 0)
    with code.when((spec.count("limits") > 0) & (tensor > 0)):
        low, high = (spec.words("limits")[end].bits_as(FLOAT64) for end in range(2))
        with code.loop(_product(1, _shape(tensor), 0, spec["rank"])) as index:
            value = _read(tensor, spec, index)
            return_if(code, ~((low <= value) & (value <= high)), 0)


def _walk_rows(isa: Isa) -> Function:
    code = Code(isa, 3)
    address, threads, budget = code.parameters
    batch = Memory(address)
    model, count = batch[_MODEL], batch[_COUNT]
    first = batch[_JOINED] // _ROWS_AT_ONCE * _ROWS_AT_ONCE
    end, running = (first + _ROWS_AT_ONCE).min(count), code.variable(0)
    for _, row in _rows(batch, batch[_STARTED], end):
        row[_FRAME] = code.result_of("start", model, row.at(_REQUEST).address)
        return_if(code, row[_FRAME].equals(0), Status.FAILED)
    batch[_STARTED] = end
    for _, row in _rows(batch, first, end):
        batch[running.get() + _FRAMES] = row[_FRAME]
        running.set(running.get() + (row[_FRAME] > 0).to(INT64))
    code.invoke("walk", batch.at(_FRAMES).address, running.get(), threads, budget)

    for number, row in _rows(batch, first, end):
        frame = Memory(row[_FRAME])
        with code.when(frame.address > 0), code.when(~frame[plan.STATUS].equals(Status.RUNNING)):
            return_if(code, ~frame[plan.STATUS].equals(Status.DONE), Status.FAILED)
            with code.loop(_padding(model).count("outputs")) as output:
                part = code.result_of("take_output", frame.address, output)
                is_joined = code.result_of("join_output", address, output, number, part)
                code.invoke("release", Memory(model)[MODEL_HOST], part)
                return_if(code, is_joined.equals(0), Status.FAILED)
            code.invoke("finish", frame.address)
            row[_FRAME], batch[_JOINED] = 0, batch[_JOINED] + 1
    return code.finish(batch[_JOINED].equals(count).select(Status.DONE, Status.RUNNING))


def _join_output(isa: Isa) -> Function:
    """`join_output(batch, output, row, part)` copies a row's output to its place, or gives 0."""
    code = Code(isa, 4)
    address, output, row, part = code.parameters
    batch = Memory(address)
    spec, sizes = _padding(batch[_MODEL]).item("outputs", output), _shape(part)
    rank, item_size = spec["rank"], spec["item_size"]
    shape, last = batch.at(_FRAMES), code.variable(0)  # The list of frames is not in use now.
    return_if(code, (rank > 2 * _ROWS_AT_ONCE) | ~sizes[0].equals(1), 0)
    shape.copy_from(sizes, rank)
    shape[0] = batch[_COUNT]
    for axis in spec.numbers("position_axes"):
        return_if(code, sizes[axis] > batch[_LENGTH], 0)
        shape[axis] = batch[_LENGTH]
        last.set(last.get().max(axis))
    with code.when(batch[output + _OUTPUTS].equals(0)):
        host = Memory(batch[_MODEL])[MODEL_HOST]
        new = code.result_of("new_tensor", host, item_size, rank, shape.address)
        return_if(code, new.equals(0), 0)
        Memory(Memory(new)[TENSOR_DATA], UINT8).clear(_product(item_size, shape, 0, rank))
        batch[output + _OUTPUTS] = new
    whole = batch[output + _OUTPUTS]
    with code.loop(rank) as axis:
        return_if(code, ~_shape(whole)[axis].equals(shape[axis]), 0)

    # From the last axis of positions on, the part's elements are neighbours in the whole too.
    inner = last.get().max(1)
    run = _product(item_size, sizes, inner, rank)
    with code.loop(_product(1, sizes, 0, inner)) as number:
        rest, place = (
            code.variable(number),
            code.variable(row * _product(item_size, shape, 1, rank)),
        )
        with code.loop(inner - 1) as step:
            axis = inner - 1 - step
            stride = _product(item_size, shape, axis + 1, rank)
            place.set(place.get() + rest.get() % sizes[axis] * stride)
            rest.set(rest.get() // sizes[axis])
        source = Memory(Memory(part)[TENSOR_DATA] + number * run, UINT8)
        Memory(Memory(whole)[TENSOR_DATA] + place.get(), UINT8).copy_from(source, run)
    return code.finish(1)


def _take_joined(isa: Isa) -> Function:
    code = Code(isa, 2)
    place = Memory(code.parameters[0]).at(code.parameters[1] + _OUTPUTS)
    tensor = place[0]
    place[0] = 0
    return code.finish(tensor)


def _finish_rows(isa: Isa) -> Function:
    code = Code(isa, 1)
    batch = Memory(code.parameters[0])
    host = Memory(batch[_MODEL])[MODEL_HOST]
    for _, row in _rows(batch, 0, batch[_COUNT]):
        with code.when(row[_FRAME] > 0):
            code.invoke("finish", row[_FRAME])
    with code.loop(_padding(batch[_MODEL]).count("outputs")) as output:
        code.invoke("release", host, batch[output + _OUTPUTS])
    code.invoke("release", host, batch.address)
    return code.finish()


def _zero_hidden(isa: Isa) -> Function:
    code = Code(isa, 4)
    model, inputs, output, tensor = code.parameters
    padding = _padding(model)
    spec, mask = padding.item("outputs", output), Memory(inputs)[padding["mask"]]
    return_if(code, spec["is_zeroed"].equals(0) | mask.equals(0))
    shape, count, length = _shape(tensor), _shape(mask)[0], _shape(mask)[1]
    for axis in spec.numbers("position_axes"):
        fits = shape[0].equals(count) & shape[axis].equals(length)
        outer, run = (
            _product(1, shape, 1, axis),
            _product(spec["item_size"], shape, axis + 1, spec["rank"]),
        )
        with code.when(fits), code.loop(count * length) as index:
            is_hidden = _read(mask, padding.item("inputs", padding["mask"]), index).equals(0)
            with code.when(is_hidden), code.loop(outer) as number:
                place = ((index // length * outer + number) * length + index % length) * run
                Memory(Memory(tensor)[TENSOR_DATA] + place, UINT8).clear(run)
    return code.finish()
