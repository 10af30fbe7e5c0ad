"""The arguments of one `InferenceSession`, and ONNX Runtime's own session for them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from onnxkiln.base.ort import session_class
from onnxkiln.compat.session_options import HonouredOptions, Providers, paired
from onnxkiln.runtime.loading import load

LOAD_OPTIONS = frozenset(load.__kwdefaults__ or ())


class Arguments(NamedTuple):
    model: Any  # An absolute path, an hf:// address or bytes, unless the program is at fault.
    settings: HonouredOptions
    providers: Providers | None
    provider_options: Sequence[Mapping[str, Any]] | None
    keywords: Mapping[str, Any]
    patch_options: Mapping[str, Any] | None  # None if the program itself chose onnxkiln.

    @property
    def paired_providers(self) -> list[tuple[str, Mapping[str, Any]]]:
        return paired(self.providers, self.provider_options)

    @property
    def load_options(self) -> dict[str, Any]:
        given = self.patch_options
        if given is None:
            given = {name: self.keywords[name] for name in LOAD_OPTIONS & self.keywords.keys()}
        return {"threads": self.settings.threads, **given}

    def open_original(self, model: Any, options: Any, must_start: bool) -> Any:
        """Open `model` with the program's arguments. `options` default to a copy of its own."""
        return session_class()(
            model,
            self.settings.rebuilt() if options is None else options,
            self.providers,
            self.provider_options,
            **{**self.keywords, "must_start": must_start},
        )
