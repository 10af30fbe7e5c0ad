"""`hf://[models/]owner/repo[@revision][/path]`: a file or a folder on Hugging Face's hub.

The hub's client finds and downloads files, but importing it takes longer than a warm start. So its
answers are noted in our cache, and hold until it moves the revision to another commit.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, Self

from onnxkiln.base.errors import ModelError
from onnxkiln.base.external_data import stays_inside
from onnxkiln.store.digests import StatCache

SCHEME = "hf://"

_ADDRESS = (
    r"hf://(?:(?P<kind>model|dataset|space)s/)?+(?P<repository>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[\w.-]+|[^/]+))?(?:/(?P<name>.+))?"
)
_WEB_PAGE = (
    r"https?://(?:www\.)?(?:huggingface|hf)\.co/"
    r"(?P<repository>(?:datasets/|spaces/)?[\w.-]+/[\w.-]+)"
    r"(?:/(?:blob|resolve|tree)/(?P<revision>[^/?#]+)(?P<path>[^?#]*))?"
)
# The first of these that is set decides where the client keeps its downloads.
_VARIABLES = ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME", "HOME")


def no_such_model(name: str) -> ModelError:
    """The error for a path that does not exist, which was often meant as a place on the hub."""
    if page := re.match(_WEB_PAGE, name):
        from urllib.parse import unquote

        revision = "" if page["revision"] in (None, "main") else f"@{page['revision']}"
        address = f"{SCHEME}{page['repository']}{revision}{unquote(page['path'] or '')}"
        return ModelError(f"{name} is a web page of the hub. Name it as {address}")
    if name.startswith(("http://", "https://")):
        return ModelError(f"{name} is a web address. Download the model, and name its file")
    top, slash, _ = name.partition("/")
    if slash and re.fullmatch(r"\w[\w.-]*", top) and not os.path.lexists(top):
        advice = f"For a file on the hub, write {SCHEME}owner/repo/path/model.onnx"
        return ModelError(f"{name} does not exist. {advice}")
    return ModelError(f"{name} does not exist")


class HubPath(NamedTuple):
    kind: str
    repository: str
    revision: str
    name: str  # Empty for the whole repository.
    notes: StatCache

    @classmethod
    def parse(cls, address: str, notes: StatCache, *, may_be_folder: bool = False) -> Self:
        if match := re.fullmatch(_ADDRESS, address.rstrip("/") if may_be_folder else address):
            revision = (match["revision"] or "main").replace("%2F", "/").replace("%2f", "/")
            name = match["name"] or ""
            if stays_inside(revision) and (stays_inside(name) if name else may_be_folder):
                return cls(match["kind"] or "model", match["repository"], revision, name, notes)
        path = "[/folder]" if may_be_folder else "/path/model.onnx"
        raise ModelError(f"{address} is not of the form hf://owner/repo[@revision]{path}")

    @property
    def address(self) -> str:
        revision = self.revision.replace("/", "%2F")
        kind = "" if self.kind == "model" else f"{self.kind}s/"
        return f"{SCHEME}{kind}{self.repository}@{revision}/{self.name}"

    def fetch(self) -> Path:
        """The file, which is downloaded only if it is not here yet."""
        snapshot = self._noted_snapshot()
        if snapshot and (snapshot / self.name).is_file():
            return snapshot / self.name
        with self._client(f"download {self.name} from") as (client, where):
            found = client.try_to_load_from_cache(self.repository, self.name, **where)
            if not isinstance(found, str):
                found = client.hf_hub_download(self.repository, self.name, **where)
        path = Path(found).absolute()
        self._note_snapshot(path.parents[self.name.count("/")])
        return path

    def beside(self, location: str) -> Self:
        """Name a file next to this one, from the same commit."""
        name = os.path.normpath(Path(self.name).parent / location).replace(os.sep, "/")
        return self._replace(revision=self._snapshot().name, name=name)

    def listed(self) -> tuple[Self, set[str]]:
        """This path at the commit that its revision names, and all the files of that commit."""
        snapshot = self._noted_snapshot() or self._find_snapshot()
        pinned, key = self._replace(revision=snapshot.name), ["hub listing", str(snapshot)]
        pinned._note_snapshot(snapshot)
        if (names := self.notes.recall(key)) is None:
            try:
                self.notes.remember(key, snapshot, names := pinned._list())
            except ModelError:  # Offline, what has been downloaded is all that there is.
                files = (path for path in snapshot.rglob("*") if path.is_file())
                if not (names := [path.relative_to(snapshot).as_posix() for path in files]):
                    raise
        return pinned, set(names)

    def _find_snapshot(self) -> Path:
        """The client's folder for the commit that was last downloaded, or else for the newest."""
        with self._client("list") as (client, where), suppress(FileNotFoundError):
            found = client.snapshot_download(
                self.repository, local_files_only=True, allow_patterns=[], **where
            )
            self._note_snapshot(snapshot := Path(found).absolute())
            return snapshot
        # The client settles on a commit when it downloads a file, so take a small one.
        names = sorted(self._list(), key=lambda name: not name.endswith("config.json"))
        if not names:
            raise ModelError(f"{self.repository}@{self.revision} holds no files")
        return self._replace(name=names[0])._snapshot()

    def _snapshot(self) -> Path:
        return self.fetch().parents[self.name.count("/")]

    def _list(self) -> list[str]:
        with self._client("list") as (client, _):
            return list(
                client.list_repo_files(self.repository, repo_type=self.kind, revision=self.revision)
            )

    @property
    def _key(self) -> list[str]:
        place = next((f"{name}={os.environ[name]}" for name in _VARIABLES if os.getenv(name)), "")
        return ["hub", self.kind, self.repository, self.revision, place]

    def _note_snapshot(self, snapshot: Path) -> None:
        if self.notes.recall(self._key) != str(snapshot):
            self.notes.remember(self._key, snapshot, str(snapshot))

    def _noted_snapshot(self) -> Path | None:
        if (noted := self.notes.recall(self._key)) is None:
            return None
        snapshot, commit = Path(noted), self.revision
        # `hf download` moves this reference. Were it not found, the client would be asked again.
        with suppress(OSError, ValueError):
            commit = (snapshot.parents[1] / "refs" / self.revision).read_text()
        return snapshot if snapshot.name == commit else None

    @contextmanager
    def _client(self, action: str) -> Iterator[tuple[ModuleType, dict[str, Any]]]:
        """Lend `huggingface_hub`, and the arguments that most of its functions share."""
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        # The client reads its variables once, and a program may set this one later.
        folder = os.path.expandvars(os.getenv("HF_HUB_CACHE", ""))
        cache_dir = Path(folder).expanduser() if folder else None
        where = {"repo_type": self.kind, "revision": self.revision, "cache_dir": cache_dir}
        try:
            import huggingface_hub

            yield huggingface_hub, where
        except Exception as error:  # Its HTTP client's errors share no base with its own.
            cause = " ".join(str(error).split())
            raise ModelError(
                f"cannot {action} {self.repository}@{self.revision}: {cause}"
            ) from error
