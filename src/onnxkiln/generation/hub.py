"""`hf://owner/repo[@revision][/folder]`: the files of a repository, listed once."""

import contextlib
import os
from typing import NamedTuple
from urllib.parse import quote

from onnxkiln.base.errors import ModelError
from onnxkiln.runtime.lookup.hub import SCHEME, HubFile


class HubFolder(NamedTuple):
    root: HubFile  # Only its repository and revision count.
    path: str

    @classmethod
    def parse(cls, address: str) -> "HubFolder":
        try:
            inside = HubFile.parse(f"{address.rstrip('/')}/_")
        except ModelError:
            raise ModelError(f"{address} is not of the form hf://owner/repo[/folder]") from None
        return cls(inside, inside.name.removesuffix("_").rstrip("/"))

    def file(self, name: str) -> HubFile:
        return self.root._replace(name=name)

    def address(self, name: str) -> str:
        revision = self.root.revision
        at = "" if revision == "main" else f"@{revision.replace('/', '%2F')}"
        kind = "" if self.root.kind == "model" else f"{self.root.kind}s/"
        return f"{SCHEME}{kind}{self.root.repository}{at}/{name}"

    def list_files(self) -> set[str]:
        """The list is kept beside the downloads, so that a later start needs no network."""
        repository, revision, _, kind = self.root
        snapshot = self.root.snapshot()
        folder = next(path for path in snapshot.parents if path.name.startswith(f"{kind}s--"))
        kept = folder / f".files-{quote(revision, safe='')}"
        with contextlib.suppress(OSError):
            return set(kept.read_text("utf-8").splitlines())
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        try:
            from huggingface_hub import list_repo_files

            names = list_repo_files(repository, repo_type=kind, revision=revision)
        except Exception as error:  # Its HTTP client's errors share no base with its own.
            here = [path for path in snapshot.rglob("*") if path.is_file()]
            if not here:
                cause = " ".join(str(error).split())
                raise ModelError(f"cannot list {repository}@{revision}: {cause}") from error
            return {path.relative_to(snapshot).as_posix() for path in here}
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            draft = kept.with_name(f"{kept.name}.{os.getpid()}")
            draft.write_text("\n".join(names), "utf-8")
            draft.replace(kept)
        return set(names)
