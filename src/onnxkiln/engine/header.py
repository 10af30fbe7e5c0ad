"""The header of an image: all that a host and the runtime know about a compiled model.

`records.py` gives its binary form. A `dtype` is NumPy's name for an element type, and `onnx_type`
its number in ONNX, or 0 if only Python can hold it.
"""

from onnxkiln.engine.records import Record

# The element types that every host has. NumPy's objects are strings.
ONNX_TYPES = {
    "float32": 1,
    "uint8": 2,
    "int8": 3,
    "uint16": 4,
    "int16": 5,
    "int32": 6,
    "int64": 7,
    "object": 8,
    "bool": 9,
    "float16": 10,
    "float64": 11,
    "uint32": 12,
    "uint64": 13,
    "bfloat16": 16,
}


class Linked(Record):
    """Code that runs at any address that starts a page."""

    code: memoryview
    exports: dict[str, int]  # Where each function starts.
    imports: dict[str, int]  # Where the address of each function of the C library goes.


class Default(Record):
    """The value of an optional input."""

    offset: int  # In the weights.
    shape: tuple[int, ...]
    tensor: int  # The first of the registers in which the runtime describes it.


class PlanInput(Record):
    name: str
    dtype: str
    onnx_type: int
    shape: tuple[int, ...]  # -1 for a free size.
    tensor: int  # The register for the address of its tensor.
    fallback: Default | None


class PlanOutput(Record):
    name: str
    dtype: str
    onnx_type: int
    shape: tuple[int, ...]
    tensor: int  # The register after this one holds the address too, while the runtime owns it.
    item_size: int
    sizes: tuple[int, ...]  # The register of each size.
    instruction: int  # The `Opcode.OUTPUTS` that makes it, or -1 for a cache that grows in place.


class EntryPoint(Record):
    """All have the same inputs and outputs. One that appends in place has one more input."""

    start: int  # Its first instruction, and the one after its last.
    end: int
    inputs: tuple[PlanInput, ...]
    outputs: tuple[PlanOutput, ...]
    output_names: tuple[str, ...]  # The model's own. A sequence is three outputs of the plan.


class Message(Record):
    """Text that quotes registers: the value of one stands between each piece and the next."""

    pieces: tuple[str, ...]
    registers: tuple[int, ...]


class Failure(Record):
    """Why a run stopped. The first one that fits applies."""

    instruction: int  # -1 fits any.
    fault: int  # It fits if the frame's FAULT is at least this.
    message: Message


class Operand(Record):
    """An input of a host call, with the register of its data, or a result, with its tensor's."""

    address: int
    dtype: str
    sizes: tuple[int, ...]


class HostCall(Record):
    """An operator that the host runs. Every host has "random.key", and only Python the others."""

    function: str  # `module.function` of `engine.host`.
    attributes: str  # Its keyword arguments, as JSON.
    has_seed: bool
    seed: int  # The bits of a float64.
    inputs: tuple[Operand | None, ...]
    results: tuple[Operand, ...]
    defines: tuple[int, ...]  # The registers of the sizes that only the call can tell.
    node: str
    op_type: str
    place: Message  # How an error's message ends.


class ProfileStep(Record):
    kernel: str
    op_type: str
    nodes: tuple[str, ...]
    flops: int  # These three are registers.
    units: int
    cost: int


class Container(Record):
    is_sequence: bool
    is_optional: bool


class MapKeys(Record):
    """The key of each column of an output that is a list of maps. One of the two is empty."""

    strings: tuple[str, ...]
    integers: tuple[int, ...]

    @property
    def keys(self) -> list[str | int]:
        return [*self.strings, *self.integers]


class Tokens(Record):
    """An input of the plan that the host makes, by tokenizing one of the model's inputs."""

    source: str
    settings: str  # Those of `host.strings.Tokenizer`, as JSON.
    node: str


class ObjectTypes(Record):
    """A model's strings, maps and containers: see `objects.py` and `containers.py`."""

    strings: tuple[str, ...]
    map_inputs: tuple[str, ...]
    map_outputs: dict[str, MapKeys]
    container_inputs: dict[str, Container]
    container_outputs: dict[str, Container]
    token_inputs: dict[str, Tokens]


class AxisSize(Record):
    """The size of axis `number` of an input or, if `input` is -1, the size `number` itself."""

    input: int
    number: int


class StateTensor(Record):
    """An output that a stream feeds back to an input."""

    input: int
    output: int
    item_size: int
    packed_item_size: int  # For a KV cache that the second entry point appends to, and else 0.
    axis: int  # The axis that a step appends to, or -1.
    has_window: bool  # It is one of the caches of `base.state.SlidingWindow`.
    is_halved: bool  # It is no such cache, but that entry point takes it in float16.
    has_default: bool
    has_placeholder: bool  # An empty output leaves the state as it is.
    first_shape: tuple[AxisSize, ...]  # Of the zeros that it starts from.


class StreamLayout(Record):
    states: tuple[StateTensor, ...]
    input_count: int
    highest_rank: int
    growth: AxisSize | None  # How many positions a step appends, if it can do so in place.
    window: int  # These three are the `size`, `room` and `total` of the sliding window, if any.
    window_room: int
    total: AxisSize | None
    irreversible: str  # A state that keeps the stream from rewinding, if there is one.


class PaddedInput(Record):
    onnx_type: int
    item_size: int
    rank: int
    has_rows: bool
    has_positions: bool
    limits: tuple[int, ...]  # None, or the bits of the lowest and the highest float64.


class PaddedOutput(Record):
    item_size: int
    rank: int
    position_axes: tuple[int, ...]
    is_zeroed: bool  # It is set to 0 at the padding.
    shows_padding: bool  # A run that must give it cannot skip padding.


class RowLayout(Record):
    """How a padded batch runs as its rows: `base.padding.Padding`, by numbers."""

    mask: int
    longest: int
    highest_rank: int
    inputs: tuple[PaddedInput, ...]
    outputs: tuple[PaddedOutput, ...]


class Header(Record):
    # The ordinary one and, for a decoder, the one that appends in place.
    entry_points: tuple[EntryPoint, ...]
    stream: StreamLayout | None  # For the pairs that have the usual names.
    padding: RowLayout | None  # Only in an export.
    table: memoryview  # int32: the instructions, and then the argument lists of the calls.
    instruction_count: int
    registers: memoryview  # int64: what a frame starts with.
    kernel_registers: tuple[int, ...]  # Each starts as a kernel's offset in the code.
    blocks: tuple[int, ...]  # The first register of each block of the arena.
    host_calls: tuple[HostCall, ...]
    failures: tuple[Failure, ...]
    steps: dict[int, ProfileStep]  # By the number of their instruction.
    objects: ObjectTypes | None
    kernels: Linked
    runtime: Linked
