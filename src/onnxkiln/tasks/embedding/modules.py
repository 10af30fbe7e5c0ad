"""What sentence-transformers does after the encoder: pooling, dense layers and normalizing.

`modules.json` lists these steps, and each has a folder with its config and weights.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxkiln.base.errors import InputError, ModelError
from onnxkiln.base.extras import library
from onnxkiln.base.signature import listed
from onnxkiln.base.specs import Array
from onnxkiln.tasks.folder import ModelFolder
from onnxkiln.tasks.settings import Settings

Function = Callable[[Array], Array]

# Each takes the vectors of the tokens that count, and their positions, which start at 1.
_POOLINGS: dict[str, Callable[[Array, Array], Array]] = {
    "cls": lambda x, _: x[0],
    "max": lambda x, _: x.max(0),
    "mean": lambda x, _: x.mean(0),
    "mean_sqrt_len_tokens": lambda x, _: x.sum(0) / math.sqrt(len(x)),
    "weightedmean": lambda x, positions: np.average(x, 0, positions),
    "lasttoken": lambda x, _: x[-1],
}
# Most folders have a flag for each pooling instead of a list, in this order.
_FLAGS = (
    "cls_token",
    "max_tokens",
    "mean_tokens",
    "mean_sqrt_len_tokens",
    "weightedmean_tokens",
    "lasttoken",
)
_CHOICES = {"mean": "mean", "cls": "cls", "last": "lasttoken", "max": "max"}


def _sigmoid(x: Array) -> Array:
    result: Array = np.exp(-np.logaddexp(0, -x))
    return result


_ACTIVATIONS: dict[str, Function] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "Sigmoid": _sigmoid,
    "SiLU": lambda x: x * _sigmoid(x),
    "GELU": lambda x: x * (1 + np.vectorize(math.erf, otypes="f")(x / math.sqrt(2))) / 2,
}


@dataclass(frozen=True)
class Pooling:
    """Turns a vector for each token into one for the text. Several modes are concatenated."""

    modes: Sequence[str]
    includes_prompt: bool = True

    def __call__(self, tokens: Array, prompt_length: int) -> Array:
        first = 0 if self.includes_prompt else prompt_length
        if len(tokens) <= first:
            return np.zeros(len(self.modes) * tokens.shape[-1], np.float32)
        kept, positions = tokens[first:].astype(np.float32), np.arange(first, len(tokens)) + 1
        return np.concatenate([_POOLINGS[mode](kept, positions) for mode in self.modes])


@dataclass(frozen=True)
class Modules:
    pooling: Pooling | None  # None if neither the folder nor the user says how.
    steps: Sequence[Function]  # From the pooled vector to the embedding.


def read_modules(folder: ModelFolder, chosen: str | None) -> Modules:
    """`chosen` replaces the folder's way of pooling."""
    if chosen is not None and not (isinstance(chosen, str) and chosen in _CHOICES):
        raise InputError(f"pooling must be one of {listed(_CHOICES)}, not {chosen!r:.60}")
    pooling, steps = Pooling([_CHOICES[chosen]]) if chosen else None, list[Function]()
    for module in folder.json_list("modules.json"):
        package, _, kind = str(module.get("type")).rpartition(".")
        path = str(module.get("path"))
        folder.add(f"{path}/config.json")
        config = folder.settings_in(f"{path}/config.json")
        match kind if package.startswith("sentence_transformers") else None:
            case "Transformer":
                pass
            case "Pooling" if chosen or folder.has(f"{path}/config.json"):
                modes = pooling.modes if pooling else _modes(config)
                pooling = Pooling(modes, config.read("include_prompt", bool, True))
            case "Pooling":
                pass  # The config was not copied with the model, so the user has to say.
            case "Dense":
                steps.append(_dense(_weights(folder, path, "linear"), config))
            case "LayerNorm":
                steps.append(_layer_norm(_weights(folder, path, "norm")))
            case "Normalize":
                steps.append(normalized)
            case _:
                raise ModelError(
                    f"modules.json of {folder.label} lists {module.get('type')!r:.120}, but only "
                    "Transformer, Pooling, Dense, LayerNorm and Normalize are supported"
                )
    return Modules(pooling, steps)


def normalized(vector: Array) -> Array:
    return vector / max(float(np.linalg.norm(vector)), 1e-12)


def activation(name: object) -> Function:
    """A function by the name of its class in PyTorch."""
    package, _, kind = str(name).rpartition(".")
    if not package.startswith("torch.nn") or kind not in _ACTIVATIONS:
        raise ValueError(f"the supported activations are torch.nn's {listed(_ACTIVATIONS)}")
    return _ACTIVATIONS[kind]


def _modes(config: Settings) -> Sequence[str]:
    def known(value: Any) -> list[str]:
        modes = [value] if isinstance(value, str) else list(value)
        if not modes or not set(modes) <= _POOLINGS.keys():
            raise ValueError(f"the supported modes are {listed(_POOLINGS)}")
        return modes

    pairs = zip(_POOLINGS, _FLAGS, strict=True)
    flagged = [mode for mode, flag in pairs if config.read(f"pooling_mode_{flag}", bool, False)]
    return config.read("pooling_mode", known, flagged or ["mean"])


def _dense(weights: Mapping[str, Array], config: Settings) -> Function:
    def on_pooled_vector(name: object) -> None:
        if name != "sentence_embedding":
            raise ValueError("only a layer on the pooled vector is supported")

    for key in ("module_input_name", "module_output_name"):
        config.read(key, on_pooled_vector, None)
    function = config.read("activation_function", activation, _ACTIVATIONS["Tanh"])
    return lambda x: function(weights["weight"] @ x + weights.get("bias", 0))


def _layer_norm(weights: Mapping[str, Array]) -> Function:
    return lambda x: (
        (x - x.mean()) / np.sqrt(x.var() + 1e-5) * weights["weight"] + weights.get("bias", 0)
    )


def _weights(folder: ModelFolder, path: str, layer: str) -> dict[str, Array]:
    import ml_dtypes  # noqa: F401 (it teaches NumPy the name "bfloat16")

    name = f"{path}/model.safetensors"
    if (file := folder.find(name)) is None:
        raise ModelError(
            f"{folder.label} has no {name}. Load the model with sentence-transformers and save it "
            "again, which writes that file."
        )
    load_file = library("safetensors.numpy").load_file
    try:
        stored = load_file(file)
        parts = ["weight", *(["bias"] if f"{layer}.bias" in stored else [])]
        return {part: np.array(stored[f"{layer}.{part}"], np.float32) for part in parts}
    except Exception as error:  # The library raises nothing narrower.
        raise ModelError(f"{file} does not hold the weights of a layer: {error}") from error
