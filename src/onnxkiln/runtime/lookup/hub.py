"""Turn `hf://[models/]owner/repo[@revision]/path` into a local file. So too datasets and spaces.

A file that is already in Hugging Face's cache is found there without importing its client.
"""

import os
import re
from pathlib import Path
from typing import NamedTuple

from onnxkiln.base.errors import ModelError
from onnxkiln.store.files import stays_inside

SCHEME = "hf://"

_ADDRESS = (
    r"hf://(?:(?P<kind>model|dataset|space)s/)?+(?P<repository>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[\w.-]+|[^/]+))?/(?P<name>.+)"
)


class HubFile(NamedTuple):
    repository: str
    revision: str
    name: str
    kind: str = "model"

    @classmethod
    def parse(cls, address: str) -> "HubFile":
        if match := re.fullmatch(_ADDRESS, address):
            revision = (match["revision"] or "main").replace("%2F", "/").replace("%2f", "/")
            if stays_inside(revision) and stays_inside(match["name"]):
                return cls(match["repository"], revision, match["name"], match["kind"] or "model")
        raise ModelError(f"{address} is not of the form hf://owner/repo[@revision]/path/model.onnx")

    def fetch(self) -> Path:
        path = self.snapshot() / self.name
        return path if path.is_file() else self._download()

    def beside(self, location: str) -> "HubFile":
        """Name a file next to this one, from the same commit."""
        name = os.path.normpath(Path(self.name).parent / location).replace(os.sep, "/")
        snapshot = self.fetch().parents[self.name.count("/")]
        return self._replace(revision=snapshot.name, name=name)

    def snapshot(self) -> Path:
        folder = _hub_cache() / f"{self.kind}s--{self.repository.replace('/', '--')}"
        try:
            commit = (folder / "refs" / self.revision).read_text().strip()
        except OSError:
            commit = self.revision
        return folder / "snapshots" / commit

    def _download(self) -> Path:
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        try:
            from huggingface_hub import hf_hub_download

            return Path(
                hf_hub_download(
                    self.repository,
                    self.name,
                    repo_type=self.kind,
                    revision=self.revision,
                    cache_dir=_hub_cache(),
                )
            )
        except Exception as error:  # Its HTTP client's errors share no base with its own.
            raise ModelError(
                f"cannot download {self.name} from {self.repository}@{self.revision}: "
                + " ".join(str(error).split())
            ) from error


def _hub_cache() -> Path:
    home = os.environ.get("HF_HOME") or Path(
        os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface"
    )
    named = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE")
    return Path(os.path.expandvars(named or Path(home, "hub"))).expanduser().absolute()
