"""The options that change what preparing makes: checking them, and storing them."""

import math
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxkiln.base.errors import InputError
from onnxkiln.base.formats import Format, Formats, Precision
from onnxkiln.base.specs import LONGEST_AXIS, Array, DType

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
else:
    ArrayLike = Any  # Importing it would add a millisecond to a warm start.

TARGETS = ("auto", "native", "ort", "webgpu")
PADDINGS = ("keep", "skip")
# What `skip` can leave out after the clean-up, whose passes have names of their own.
IN_PLACE, SLIDING_WINDOW, CHAINS, NARROW_WEIGHTS, WINOGRAD = COMPILER_STEPS = (
    "append_in_place",
    "sliding_window",
    "chains",
    "narrow_weights",
    "winograd",
)
_OTHER_SPELLINGS = {"fp32": "f32", "fp16": "f16"}

Shapes = Mapping[str, Sequence[int | None]]
Providers = Sequence[str | tuple[str, Mapping[str, object]]]
Samples = Mapping[str, ArrayLike] | Iterable[Mapping[str, ArrayLike]]


@dataclass(frozen=True)
class Options:
    """The options of `load` in one checked spelling. `threads` and the like are not among them."""

    target: str = "auto"
    precision: Precision = Precision.F32
    shapes: Mapping[str, tuple[int | None, ...]] = field(default_factory=dict)
    providers: tuple[tuple[str, Mapping[str, str]], ...] = ()
    require_device: bool | None = None
    samples: Sequence[Mapping[str, Array]] = ()
    tolerance: float | None = None
    skip: frozenset[str] = frozenset()
    cpu: str | None = None
    padding: str = "keep"
    # The formats that were chosen from samples, by source node. Only a .kiln file sets this.
    formats: Formats | None = None


def checked_options(
    *,
    target: str = "auto",
    precision: str = "f32",
    shapes: Shapes | None = None,
    providers: Providers | None = None,
    require_device: bool | None = None,
    samples: Samples | None = None,
    tolerance: float | None = None,
    skip: Iterable[str] = (),
    cpu: str | None = None,
    padding: str = "keep",
) -> Options:
    """Turn what a user may write into Options, or raise InputError."""
    precision = _OTHER_SPELLINGS.get(str(precision), precision)
    for name, value, choices in (
        ("target", target, TARGETS),
        ("precision", precision, tuple(Precision)),
        ("padding", padding, PADDINGS),
    ):
        if value not in choices:
            raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    if not isinstance(cpu, str | None):
        raise InputError(f'cpu must be a name such as "x86-64-v3", not {cpu!r}')
    options = Options(
        target=target,
        precision=Precision(precision),
        shapes=_checked_shapes({} if shapes is None else shapes),
        providers=_checked_providers(providers or ()),
        require_device=require_device,
        samples=_checked_samples(() if samples is None else samples),
        tolerance=None if tolerance is None else _checked_tolerance(tolerance),
        skip=_checked_names(skip or ()),
        cpu=cpu,
        padding=padding,
    )
    if target == "native" and options.providers:
        raise InputError('providers belong to ONNX Runtime: leave out target="native" to use them')
    return options


def checked_count(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
        raise InputError(f"{name} must be a whole number, 1 or more, not {value!r}")
    return int(value)


def encode_options(options: Options) -> tuple[dict[str, Any], bytes]:
    """Give JSON, and the samples' values. Equal options give equal results."""
    arrays = [array for sample in options.samples for array in sample.values()]
    fields = vars(options) | {
        "samples": [
            [_describe_array(name, array) for name, array in sample.items()]
            for sample in options.samples
        ],
        "skip": sorted(options.skip),
    }
    return fields, b"".join(array.tobytes() for array in arrays if array.dtype != object)


def decode_options(fields: Mapping[str, Any], values: bytes | memoryview) -> Options:
    position = 0

    def next_array(described: Mapping[str, Any]) -> Array:
        nonlocal position
        if "strings" in described:
            return np.array(described["strings"], object).reshape(described["shape"])
        shape, dtype = described["shape"], dtype_named(described["dtype"])
        array = np.frombuffer(values, dtype, math.prod(shape), position).reshape(shape)
        position += array.nbytes
        return array

    named = dict(fields)
    formats, samples = named.pop("formats", None), named.pop("samples", ())
    arrays = [{each["name"]: next_array(each) for each in sample} for sample in samples]
    return replace(checked_options(**named, samples=arrays), formats=decode_formats(formats))


def decode_formats(stored: Mapping[str, str] | None) -> Formats | None:
    if stored is None:
        return None
    if unknown := set(dict(stored).values()) - set(Format):
        raise InputError(f"the format {unknown.pop()!r} is unknown. Upgrade onnxkiln")
    return {name: Format(own) for name, own in dict(stored).items()}


def dtype_named(name: str) -> DType:
    try:
        return np.dtype(name)
    except TypeError:
        import ml_dtypes  # bfloat16 and the like; onnx depends on it.

        return np.dtype(getattr(ml_dtypes, name, name))


def parse_size(text: str, what: str) -> int:
    """Read a number of bytes such as `1000000`, `500M` or `1.5GiB`. Units are powers of 1024."""
    number = text.strip().upper().removesuffix("B").removesuffix("I")
    power = "KMGT".find(number[-1:] or "?") + 1
    try:
        size = float(number[:-1] if power else number) * 1024**power
    except ValueError:
        size = math.nan
    if not 0 <= size < math.inf:
        raise InputError(f'{what} must be a size such as 500M or 10G, not "{text}"')
    return int(size)


def size_from_environment(name: str) -> int | None:
    return parse_size(text, name) if (text := os.environ.get(name)) else None


def _checked_shapes(shapes: Shapes) -> dict[str, tuple[int | None, ...]]:
    if not isinstance(shapes, Mapping) or not all(isinstance(name, str) for name in shapes):
        raise InputError(f"shapes must map input names to tuples of sizes, not {shapes!r}")
    checked = {}
    for name in sorted(shapes):
        problem = InputError(
            f'the shape of "{name}" must hold sizes from 0 to {LONGEST_AXIS}, or None for a free '
            f"one, not {shapes[name]!r}"
        )
        try:
            sizes = tuple(None if size is None else operator.index(size) for size in shapes[name])
        except TypeError:
            raise problem from None
        if not all(size is None or 0 <= size <= LONGEST_AXIS for size in sizes):
            raise problem
        checked[name] = sizes
    return checked


def _checked_providers(providers: Providers) -> tuple[tuple[str, Mapping[str, str]], ...]:
    checked = []
    for provider in providers if isinstance(providers, list | tuple) else [providers]:
        match provider:
            case str(name):
                checked.append((name, dict[str, str]()))
            case (str(name), Mapping() as settings):
                checked.append((name, dict(sorted((str(k), str(v)) for k, v in settings.items()))))
            case _:
                raise InputError(f"a provider is a name or (name, options), not {provider!r}")
    return () if checked == [("CPUExecutionProvider", {})] else tuple(checked)


def _checked_samples(samples: Samples) -> tuple[dict[str, Array], ...]:
    several = isinstance(samples, Iterable) and not isinstance(samples, Mapping)
    checked = []
    for sample in samples if several else [samples]:
        if not isinstance(sample, Mapping) or not all(isinstance(name, str) for name in sample):
            raise InputError("samples must be a list of dicts, each of input name to array")
        checked.append({name: _own_copy(name, sample[name]) for name in sorted(sample)})
    return tuple(checked)


def _own_copy(name: str, value: ArrayLike) -> Array:
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InputError(f'the sample of "{name}" is not an array: {error}') from None
    if array.dtype.kind in "OSU":
        if not all(isinstance(item, str | bytes) for item in array.flat):
            raise InputError(f'the sample of "{name}" holds neither numbers nor strings')
        return array.astype(str).astype(object)
    return np.array(array, array.dtype.newbyteorder("="), order="C")


def _checked_tolerance(tolerance: float) -> float:
    if not isinstance(tolerance, int | float | np.floating) or not tolerance >= 0:
        raise InputError(f"tolerance must be a number from 0 up, not {tolerance!r}")
    return float(tolerance)


def _checked_names(skip: Iterable[str]) -> frozenset[str]:
    names = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    if not all(isinstance(name, str) for name in names):
        raise InputError(f"skip must hold names of passes, not {skip!r}")
    return frozenset(map(str, names))


def _describe_array(name: str, array: Array) -> dict[str, Any]:
    content = {"strings": list(array.flat)} if array.dtype == object else {}
    return {"name": name, "dtype": array.dtype.name, "shape": array.shape, **content}
