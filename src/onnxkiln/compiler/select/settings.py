"""What a model is being lowered for, and what lowering has to report."""

import contextvars
from dataclasses import dataclass, field

from onnxkiln.base.report import Rewrite
from onnxkiln.compiler.llvm.isa import Isa
from onnxkiln.compiler.tensor import scope


@dataclass(frozen=True)
class Settings:
    isa: Isa
    precision: str = "f32"
    keep_float32: frozenset[str] = frozenset()
    skip: frozenset[str] = frozenset()
    narrowed: dict[str, None] = field(default_factory=dict)
    rewrites: list[Rewrite] = field(default_factory=list)

    def narrows_this_node(self) -> bool:
        return self.precision != "f32" and scope.current().origin.name not in self.keep_float32

    def decline(self, fusion: str, reason: str) -> None:
        self.rewrites.append(Rewrite(fusion, (scope.current().origin.name,), reason))

    def record(self, rewrite: str) -> None:
        self.rewrites.append(Rewrite(rewrite, (scope.current().origin.name,)))


active: contextvars.ContextVar[Settings] = contextvars.ContextVar("settings")


def settings() -> Settings:
    return active.get()
