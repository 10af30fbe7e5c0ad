"""A model's settings: which of its configs has the say, and whether a value is of its kind."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self, TypeGuard, TypeVar

import numpy as np

from onnxkiln.base.errors import ModelError

T = TypeVar("T")
Default = TypeVar("Default")

CONFIGS = _GENERATION, _GENAI, _MODEL = (
    "generation_config.json",
    "genai_config.json",
    "config.json",
)


class Settings:
    """Objects of JSON, each with the name of its file. The first that has a key gives its value."""

    def __init__(self, label: str, sections: Iterable[tuple[str, object]]) -> None:
        self.label = label
        self._sections = [(name, each) for name, each in sections if isinstance(each, dict)]

    @classmethod
    def of_model(cls, label: str, configs: Mapping[str, dict[str, Any]]) -> Self:
        """What the model is: its files, sizes and special tokens. Any config may say."""
        sections = [
            (name, section)
            for name, config in configs.items()
            for section in (config, config.get("model"), config.get("text_config"))
        ]
        return cls(label, sections)

    @classmethod
    def of_generation(cls, label: str, configs: Mapping[str, dict[str, Any]]) -> Self:
        """How it generates. As in transformers, a generation_config.json hides config.json.

        One that says that it was only derived from config.json does not.
        """
        own = configs.get(_GENERATION)
        sections = [(_GENERATION, own), (_GENAI, configs.get(_GENAI, {}).get("search"))]
        if own is None or own.get("_from_model_config"):
            model = configs.get(_MODEL, {})
            parts = (model, model.get("decoder"), model.get("text_config"))
            sections += [(_MODEL, part) for part in parts]
        return cls(label, sections)

    def read(self, key: str, convert: Callable[[Any], T], default: Default) -> T | Default:
        """Dots in a key lead into an object. A null counts as absent."""
        for name, section in self._sections:
            value: Any = section
            for part in key.split("."):
                value = value.get(part) if isinstance(value, dict) else None
            if value is not None:
                try:
                    return convert(value)
                except (TypeError, ValueError, OverflowError) as error:
                    raise ModelError(
                        f"{key} in {name} of {self.label} cannot be {value!r:.80}: {error}"
                    ) from None
        return default

    def first_integer(self, *keys: str) -> int | None:
        """The value of the first of these keys that is set."""
        return next((value for key in keys for value in self.read(key, integers, ())), None)


def is_integer(value: object) -> TypeGuard[int]:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def integer(value: object) -> int:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not (is_integer(value) and abs(value) < 2**63):
        raise ValueError(f"{value!r:.40} is not a whole number")
    return value


def integers(value: object) -> tuple[int, ...]:
    """One whole number, or a list of them."""
    return tuple(map(integer, value if isinstance(value, list) else [value]))


def number(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or math.isnan(value):
        raise ValueError(f"{value!r:.40} is not a number")
    return float(value)


def positive(value: object) -> float:
    if not 0 < number(value) < math.inf:
        raise ValueError("it must be above 0")
    return number(value)
