"""Which of a folder's ONNX files to use, going by the names that exporters give them.

optimum names a file for its part, such as "encoder_model.onnx". transformers.js and
sentence-transformers add a *variant* for each precision, as in "decoder_model_merged_q4.onnx".
"""

import re
from collections.abc import Collection, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from onnxkiln.base.errors import ModelError
from onnxkiln.base.signature import listed

EXTENSIONS = (".onnx", ".kiln")

_ENCODER, _MERGED, _FIRST, _WITH_PAST, _PLAIN = _STEMS = (
    "encoder_model",
    "decoder_model_merged",
    "decoder_model",
    "decoder_with_past_model",
    "model",
)
DECODERS = (_MERGED, _PLAIN, _WITH_PAST, _FIRST)
ENCODERS = (_PLAIN, _ENCODER)
_NAME = re.compile(rf"({'|'.join(_STEMS)})(.*)\.(?:onnx|kiln)")

# The model as it was trained comes first, and then what a CPU runs best.
EXACT_FIRST = ("", "_q4", "_quantized", "_int8", "_uint8", "_q4f16", "_fp16")
SMALL_FIRST = ("_q4", "_q4f16", "_quantized", "_int8", "_uint8", "_fp16", "")


class Models(NamedTuple):
    """What to give to `load`."""

    decoder: str
    first_decoder: str | None = None  # Takes the prompt, if `decoder` needs a past.
    encoder: str | None = None


def best_file(
    names: Collection[str], stems: Sequence[str], variants: Sequence[str], label: str
) -> str | None:
    """The first variant of any of these parts, or else the only file that could be one."""
    for variant in variants:
        for stem in stems:
            if name := _sibling(stem, [variant], EXTENSIONS, names):
                return name
    others = [name for name in names if _ENCODER in stems or not name.startswith(_ENCODER)]
    if len(others) > 1:
        raise ModelError(f"{label} holds {listed(others)}. Name the one to use.")
    return next(iter(others), None)


def best_subfolder(paths: Collection[str], label: str) -> PurePosixPath | None:
    """onnxruntime-genai's repositories have a folder for each device and precision."""
    folders = sorted({str(PurePosixPath(path).parent) for path in paths})
    for_cpu = [folder for folder in folders if "cpu" in folder.lower()]
    if len(folders) > 1 and not for_cpu:
        raise ModelError(f"{label} has models in {listed(folders)}. Name the folder to use.")
    # Of "cpu-int4" and "cpu-int4-acc-level-4", the second multiplies integers, and is the faster.
    return PurePosixPath((for_cpu or folders)[-1]) if folders else None


def with_companions(name: str, names: Collection[str], label: str) -> Models:
    """The models that go with one of them: of the same variant, or else of any usual one."""
    match = _NAME.fullmatch(name)
    stem, variant = match.groups() if match else (_PLAIN, "")

    def sibling(stem: str) -> str | None:
        extensions = (PurePosixPath(name).suffix, *EXTENSIONS)
        return _sibling(stem, (variant, *EXACT_FIRST), extensions, names)

    if stem == _ENCODER:
        decoder = sibling(_MERGED) or sibling(_WITH_PAST) or sibling(_FIRST)
        if decoder is None:
            raise ModelError(f"{label} is an encoder, and there is no decoder beside it")
        return with_companions(decoder, names, label)._replace(encoder=name)
    if stem == _FIRST and (with_past := sibling(_WITH_PAST)):
        return Models(with_past, name, sibling(_ENCODER))
    return Models(name, sibling(_FIRST) if stem == _WITH_PAST else None, sibling(_ENCODER))


def _sibling(
    stem: str, variants: Collection[str], extensions: Collection[str], names: Collection[str]
) -> str | None:
    wanted = (f"{stem}{variant}{extension}" for variant in variants for extension in extensions)
    return next((name for name in wanted if name in names), None)
