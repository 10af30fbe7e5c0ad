"""A model's folder, on disk or on the hub: its configs, its tokenizer, and the models to use."""

import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from onnxkiln.base.errors import InputError, ModelError
from onnxkiln.base.notices import warn
from onnxkiln.base.system import total_memory
from onnxkiln.runtime.lookup.hub import SCHEME, HubPath, no_such_model
from onnxkiln.store.cache import Cache
from onnxkiln.tasks import variants
from onnxkiln.tasks.purpose import Purpose, export_advice, purpose_of
from onnxkiln.tasks.settings import CONFIGS, Settings
from onnxkiln.tasks.variants import EXTENSIONS, Models

_TEXT_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
_GENAI_CONFIG = "genai_config.json"
_MARKS_OF_AN_EXPORT = ("config.json", _GENAI_CONFIG, "modules.json", "tokenizer.json")
# The modules of sentence-transformers have folders such as "1_Pooling".
_LOCAL_PATTERNS = ("*", "onnx/*", "[0-9]*_*/*")
_REPOSITORY = re.compile(r"(\w[\w.-]*)/[\w.-]+(@[^/]+)?(/.+)?")
# Loading a model takes more memory than its weights, and the machine has other work to do.
_MOST_OF_MEMORY = 1 / 3


class _File(NamedTuple):
    path: Path
    data: bytes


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
        self.label = self._source = os.fspath(model)
        self._fetch: Callable[[str], Path]
        self._address: Callable[[str], str]
        address = hub_address(model)
        inside = self._list_hub(address, Cache(cache_dir)) if address else self._list_local()
        path = PurePosixPath(inside)
        self._named = path.name if inside in self._names else None
        if self._named is None and inside not in ("", ".") and not self._has_folder(path):
            raise ModelError(f"{self.label} does not exist")
        self._folder = path.parent if self._named else self._folder_of_models(path)
        paths = {name: self.find(name) for name in (*CONFIGS, *_TEXT_FILES)}
        self._files = {name: _read(found) for name, found in paths.items() if found}
        configs = {name: self.json(name) for name in CONFIGS if self.has(name)}
        self.settings = Settings.of_model(self.label, configs)
        self.generation_settings = Settings.of_generation(self.label, configs)

    def _list_hub(self, address: str, cache: Cache) -> str:
        try:
            hub = HubPath.parse(address, cache.stat_cache, may_be_folder=True)
            remote, self._names = hub.listed()
        except ModelError as error:
            if address == self.label:
                raise
            raise ModelError(f"{self.label} does not exist on this machine, and {error}") from error
        self._source = remote.repository
        self._fetch = lambda name: remote._replace(name=name).fetch()
        self._address = lambda name: remote._replace(name=name).address
        return remote.name

    def _list_local(self) -> str:
        root, inside = _local_root(self.label)
        self._names = _local_names(root)
        self._fetch, self._address = root.joinpath, lambda name: os.fspath(root / name)
        return inside

    def _has_folder(self, folder: PurePosixPath) -> bool:
        return any(PurePosixPath(name).is_relative_to(folder) for name in self._names)

    def _folder_of_models(self, top: PurePosixPath) -> PurePosixPath:
        for folder in (top, top / "onnx"):
            if self._models_in(folder):
                return folder
        paths = (path for path in map(PurePosixPath, self._names) if path.is_relative_to(top))
        exports = [str(path) for path in paths if path.name == _GENAI_CONFIG]
        return variants.best_subfolder(exports, self.label) or top

    def _models_in(self, folder: PurePosixPath) -> list[str]:
        paths = map(PurePosixPath, self._names)
        return sorted(p.name for p in paths if p.parent == folder and p.suffix in EXTENSIONS)

    def find(self, name: str) -> Path | None:
        """A file beside the models, or in a folder above them. It is downloaded if need be."""
        for folder in (self._folder, *self._folder.parents):
            if (folder / name).as_posix() in self._names:
                return self._fetch((folder / name).as_posix())
        return None

    def add(self, name: str) -> None:
        """Read a further file for `text` and `json`, if there is one."""
        if path := self.find(name):
            self._files[name] = _read(path)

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
        if not isinstance(content := self._parsed(name, "{}"), dict):
            raise ModelError(f"{self._files[name].path} must hold a JSON object")
        return content

    def json_list(self, name: str) -> list[dict[str, Any]]:
        content = self._parsed(name, "[]")
        if not (isinstance(content, list) and all(isinstance(each, dict) for each in content)):
            raise ModelError(f"{self._files[name].path} must hold a list of JSON objects")
        return content

    def _parsed(self, name: str, default: str) -> object:
        try:
            return json.loads(self.text(name) or default)
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{self._files[name].path} is not valid JSON: {error}") from None

    def settings_in(self, *names: str) -> Settings:
        return Settings(self.label, [(name, self.json(name)) for name in names])

    def added_tokens(self) -> dict[str, int]:
        """The ids of the tokenizer's special and other added tokens, by their text."""
        try:
            added = self.json("tokenizer.json").get("added_tokens") or ()
            return {str(each["content"]): int(each["id"]) for each in added}
        except (KeyError, TypeError, ValueError):
            raise ModelError(f"tokenizer.json of {self.label} has bad added_tokens") from None

    @classmethod
    def of(cls, model: "FolderSource", load_options: Mapping[str, Any]) -> "ModelFolder":
        return (
            model if isinstance(model, ModelFolder) else cls(model, load_options.get("cache_dir"))
        )

    @property
    def paths(self) -> list[Path]:
        """The files that were read."""
        return [file.path for file in self._files.values()]

    @property
    def has_alternatives(self) -> bool:
        """Whether the folder has several ONNX files, and the user named none of them."""
        return not self._named and sum(name.endswith(EXTENSIONS) for name in self._names) > 1

    @property
    def purpose(self) -> Purpose | None:
        """What the configs say that the model is for. None if it is none of our tasks."""
        return purpose_of(self.settings, self.has)

    def model(self, purpose: Purpose) -> str:
        """What to give to `load`, for a task that needs one model."""
        names = self._models_in(self._folder)
        name = self._named or variants.best_file(
            names, variants.ENCODERS, variants.EXACT_FIRST, self.label
        )
        if name is None:
            raise self._lacks("model", purpose)
        return self._address((self._folder / name).as_posix())

    def models(self) -> Models:
        """What to give to `load`, for generating."""
        names = self._models_in(self._folder)
        declared = self.settings.read("decoder.filename", str, "")
        encoder = self.settings.read("encoder.filename", str, "")
        if declared in names and self._named in (None, declared):
            chosen = Models(declared, None, encoder if encoder in names else None)
        else:
            chosen = variants.with_companions(
                self._named or self._decoder(names), names, self.label
            )
        addresses = (name and self._address((self._folder / name).as_posix()) for name in chosen)
        return Models._make(addresses)

    def _decoder(self, names: list[str]) -> str:
        exact = variants.best_file(names, variants.DECODERS, variants.EXACT_FIRST, self.label)
        if exact is None:
            is_speech = self.purpose is Purpose.TRANSCRIBE
            raise self._lacks("decoder", Purpose.TRANSCRIBE if is_speech else Purpose.GENERATE)
        size, memory = _float32_bytes(self.settings), total_memory()
        if not memory or size <= _MOST_OF_MEMORY * memory:
            return exact
        small = variants.best_file(names, variants.DECODERS, variants.SMALL_FIRST, self.label)
        if small != exact:
            warn(
                f"{self.label} has about {size / 1e9:.0f} GB of weights in float32, too much for "
                f"this machine, so {small} is used. Name {exact} to use that instead.",
                once_for=self.label,
            )
        return small or exact

    def _lacks(self, part: str, purpose: Purpose) -> ModelError:
        advice = export_advice(self._source, purpose, self.settings, self.has)
        return ModelError(f"{self.label} holds no {part} as an .onnx or .kiln file. {advice}")


FolderSource = str | os.PathLike[str] | ModelFolder


def hub_address(model: str | os.PathLike[str]) -> str | None:
    """A string `owner/repo` is on the hub, unless it could be a path from the current folder."""
    if not isinstance(model, str):
        return None
    if model.startswith(SCHEME):
        return model
    match = _REPOSITORY.fullmatch(model)
    is_local = (
        not match or os.path.lexists(match[1]) or (not match[3] and model.endswith(EXTENSIONS))
    )
    return None if is_local else SCHEME + model


def export_files(path: Path) -> list[Path]:
    """The files that `ModelFolder(path)` may use, without reading any.

    There are none unless `path` is an export, which has configs and a model, or is a file in one.
    """
    try:
        root, inside = _local_root(os.fspath(path))
        folder = root / inside if path.is_dir() else (root / inside).parent
        marks = (each / name for each in {root, folder} for name in _MARKS_OF_AN_EXPORT)
        names = sorted(_local_names(root)) if any(map(Path.is_file, marks)) else []
    except (ModelError, OSError):  # It is not ours to read, or it has just gone.
        return []
    paths = [p for p in map(root.joinpath, names) if p.is_file() and not p.name.startswith(".")]
    models = [each for each in paths if each.suffix in EXTENSIONS and each.is_relative_to(folder)]
    read = (*CONFIGS, *_TEXT_FILES, "model.safetensors")
    return models + [each for each in paths if each.name in read] if models else []


def _local_names(root: Path) -> set[str]:
    exports = [p.parent for up in ("*", "*/*") for p in root.glob(f"{up}/{_GENAI_CONFIG}")]
    found = [path for pattern in _LOCAL_PATTERNS for path in root.glob(pattern)]
    found += [path for folder in exports for path in folder.glob("*")]
    files = (path for path in found if path.is_file() or not path.exists())  # Or dead links.
    return {path.relative_to(root).as_posix() for path in files}


def _float32_bytes(settings: Settings) -> int:
    """An estimate of a transformer's size, or 0 if its config does not give the sizes."""
    keys = "hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size"
    width, inner, layers, words = (settings.first_integer(key) or 0 for key in keys)
    experts = settings.first_integer("num_local_experts", "num_experts") or 1
    inner = settings.first_integer("moe_intermediate_size") or inner
    return 4 * width * (words + layers * 3 * (width + inner * experts))


def _read(path: Path) -> _File:
    try:
        return _File(path, path.read_bytes())
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error


def _local_root(name: str) -> tuple[Path, str]:
    """The folder that holds the whole export, and where `name` is in it."""
    if not os.path.exists(name):  # noqa: PTH110, which unlike Path.exists never raises
        raise no_such_model(name)
    path = Path(os.path.abspath(name))  # noqa: PTH100, as a hub's cache needs its links kept
    folder = path if path.is_dir() else path.parent
    root = folder.parent if folder.name == "onnx" else folder
    return root, path.relative_to(root).as_posix()
