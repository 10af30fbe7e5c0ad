"""The layouts of export folders: which files are the encoder and the decoders, and the settings."""

import json
import os
import re
from collections.abc import Callable, Collection
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from onnxkiln.base.errors import InputError, ModelError
from onnxkiln.base.signature import listed
from onnxkiln.runtime.lookup.hub import SCHEME, HubPath
from onnxkiln.store.cache import Cache
from onnxkiln.tasks.settings import CONFIGS, Settings

_EXTENSIONS = (".onnx", ".kiln")
# optimum's names. transformers.js adds a variant, as in "decoder_model_merged_q4.onnx".
_ENCODER, _MERGED, _FIRST, _WITH_PAST, _PLAIN = _STEMS = (
    "encoder_model",
    "decoder_model_merged",
    "decoder_model",
    "decoder_with_past_model",
    "model",
)
_NAME = re.compile(rf"({'|'.join(_STEMS)})(.*)\.(?:onnx|kiln)")
# The model as it was trained comes first, and then what a CPU runs best.
_VARIANTS = ("", "_q4", "_quantized", "_int8", "_q4f16", "_fp16")
_TEXT_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)


class _File(NamedTuple):
    path: Path
    data: bytes


class Models(NamedTuple):
    """What to give to `load`."""

    decoder: str
    first_decoder: str | None = None  # Takes the prompt, if `decoder` needs a past.
    encoder: str | None = None


class ModelFolder:
    """A folder on disk or on the hub, named by itself or by one of the models in it.

    Its configs, tokenizer and template are read at once, so that they go with the models' weights.
    """

    def __init__(
        self, model: str | os.PathLike[str], cache_dir: str | os.PathLike[str] | None = None
    ) -> None:
        if not isinstance(model, str | os.PathLike):
            raise InputError(
                "the model must be an export folder, an .onnx or .kiln file, or "
                f"hf://owner/repo[/folder], not {type(model).__name__}"
            )
        self.label = os.fspath(model)
        self._fetch: Callable[[str], Path]
        self._address: Callable[[str], str]
        if self.label.startswith(SCHEME):
            notes = Cache(cache_dir).stat_cache
            remote, self._names = HubPath.parse(self.label, notes, may_be_folder=True).listed()
            self._fetch = lambda name: remote._replace(name=name).fetch()
            self._address = lambda name: remote._replace(name=name).address
            inside = remote.name
        else:
            root, inside = _local_root(Path(self.label))
            found = (*root.glob("*"), *root.glob("onnx/*"))
            files = (
                path for path in found if path.is_file() or not path.exists()
            )  # Or dead links.
            self._names = {path.relative_to(root).as_posix() for path in files}
            self._fetch, self._address = root.joinpath, lambda name: os.fspath(root / name)
        path = PurePosixPath(inside)
        self._named = path.name if inside in self._names else None
        if self._named is None and path.suffix in _EXTENSIONS and not self._files_in(path):
            raise ModelError(f"{self.label} does not exist")
        self._folder = path.parent if self._named else path
        if not self._named and not any(n.endswith(_EXTENSIONS) for n in self._files_in(path)):
            self._folder = path / "onnx"
        paths = {name: self._find(name) for name in (*CONFIGS, *_TEXT_FILES)}
        self._files = {name: _read(found) for name, found in paths.items() if found}
        configs = {name: self.json(name) for name in CONFIGS if self.has(name)}
        self.settings = Settings.of_model(self.label, configs)
        self.generation_settings = Settings.of_generation(self.label, configs)

    def _files_in(self, folder: PurePosixPath) -> list[str]:
        return sorted(
            path.name for path in map(PurePosixPath, self._names) if path.parent == folder
        )

    def _find(self, name: str) -> Path | None:
        """A file beside the models, or in a folder above them."""
        for folder in (self._folder, *self._folder.parents):
            if (folder / name).as_posix() in self._names:
                return self._fetch((folder / name).as_posix())
        return None

    def has(self, name: str) -> bool:
        return name in self._files

    def text(self, name: str) -> str | None:
        if name not in self._files:
            return None
        path, data = self._files[name]
        if data.startswith(b"version https://git-lfs"):
            raise ModelError(f"{path} is a Git LFS pointer. Run `git lfs pull` in its repository.")
        try:
            text = data.decode(json.detect_encoding(data))
        except UnicodeError as error:
            raise ModelError(f"{path} is not valid Unicode. Save it as UTF-8: {error}") from None
        if not text or text.isspace():
            raise ModelError(f"{path} is empty. Download or export it again.")
        return text

    def json(self, name: str) -> dict[str, Any]:
        """The content of a JSON file, or nothing if there is no such file."""
        try:
            content = json.loads(self.text(name) or "{}")
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{self._files[name].path} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise ModelError(f"{self._files[name].path} must hold a JSON object")
        return content

    def added_tokens(self) -> dict[str, int]:
        """The ids of the tokenizer's special and other added tokens, by their text."""
        try:
            added = self.json("tokenizer.json").get("added_tokens") or ()
            return {str(each["content"]): int(each["id"]) for each in added}
        except (KeyError, TypeError, ValueError):
            raise ModelError(f"tokenizer.json of {self.label} has bad added_tokens") from None

    def models(self) -> Models:
        names = [name for name in self._files_in(self._folder) if name.endswith(_EXTENSIONS)]
        declared = self.settings.read("decoder.filename", str, "")
        encoder = self.settings.read("encoder.filename", str, "")
        if declared in names and self._named in (None, declared):
            chosen = Models(declared, None, encoder if encoder in names else None)
        else:
            chosen = _by_their_names(self._named or self._default(names), names, self.label)
        addresses = (name and self._address((self._folder / name).as_posix()) for name in chosen)
        return Models._make(addresses)

    def _default(self, names: Collection[str]) -> str:
        for variant in _VARIANTS:
            for stem in (_MERGED, _PLAIN, _WITH_PAST, _FIRST):
                if name := _sibling(stem, [variant], _EXTENSIONS, names):
                    return name
        decoders = [name for name in names if not name.startswith(_ENCODER)]
        if len(decoders) == 1:
            return decoders[0]
        if decoders:
            raise ModelError(f"{self.label} holds {listed(decoders)}. Name the one to use.")
        raise ModelError(
            f"{self.label} holds no decoder as an .onnx or .kiln file. Export one with "
            "`optimum-cli export onnx --model NAME FOLDER`."
        )


def _read(path: Path) -> _File:
    try:
        return _File(path, path.read_bytes())
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error


def _local_root(path: Path) -> tuple[Path, str]:
    """The folder that holds the whole export, and where `path` is in it."""
    if not os.path.exists(path):  # noqa: PTH110, which unlike Path.exists never raises
        raise ModelError(f"{path} does not exist")
    path = Path(os.path.abspath(path))  # noqa: PTH100, as a hub's cache needs its links kept
    folder = path if path.is_dir() else path.parent
    root = folder.parent if folder.name == "onnx" else folder
    return root, path.relative_to(root).as_posix()


def _sibling(
    stem: str, variants: Collection[str], extensions: Collection[str], names: Collection[str]
) -> str | None:
    wanted = (f"{stem}{variant}{extension}" for variant in variants for extension in extensions)
    return next((name for name in wanted if name in names), None)


def _by_their_names(name: str, names: Collection[str], label: str) -> Models:
    """The models that go with one of them: of the same variant, or else of any usual one."""
    match = _NAME.fullmatch(name)
    stem, variant = match.groups() if match else (_PLAIN, "")

    def sibling(stem: str) -> str | None:
        extensions = (PurePosixPath(name).suffix, *_EXTENSIONS)
        return _sibling(stem, (variant, *_VARIANTS), extensions, names)

    if stem == _ENCODER:
        decoder = sibling(_MERGED) or sibling(_WITH_PAST) or sibling(_FIRST)
        if decoder is None:
            raise ModelError(f"{label} is an encoder, and there is no decoder beside it")
        return _by_their_names(decoder, names, label)._replace(encoder=name)
    if stem == _FIRST and (with_past := sibling(_WITH_PAST)):
        return Models(with_past, name, sibling(_ENCODER))
    return Models(name, sibling(_FIRST) if stem == _WITH_PAST else None, sibling(_ENCODER))
