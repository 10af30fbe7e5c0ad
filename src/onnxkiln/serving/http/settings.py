"""What a server is told when it starts."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class ServerSettings:
    """The flags of `onnxkiln serve`. Sizes are in bytes, times in seconds, limits for a worker."""

    source: str  # A folder of models, or one model.
    name: str | None  # What to call that one model.
    pooling: str | None  # For that one model, or for those whose folders do not say.
    host: str
    port: int
    workers: int
    preload: bool
    idle_timeout: float  # 0 keeps models for ever.
    max_batch: int
    max_wait: float
    max_queue: int
    independent_rows: bool | None
    max_body: int
    max_memory: int
    max_answers: int
    max_audio: float
    request_timeout: float  # 0 lets a request run for ever.
    client_timeout: float
    shutdown_timeout: float
    load_options: Mapping[str, Any]
    token: str | None = field(repr=False)
    scratch: Path = Path()  # A temporary folder that all workers share. `serve` sets it.

    @property
    def shared_folder(self) -> Path | None:
        """Where workers exchange commands and metrics, if there are several."""
        return self.scratch if self.workers > 1 else None
