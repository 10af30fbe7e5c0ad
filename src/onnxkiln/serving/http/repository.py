"""The models that a server offers, kept in step with their folder."""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping
from http import HTTPStatus
from typing import Generic

from onnxkiln.base.signature import listed
from onnxkiln.serving.http.broadcast import Broadcast
from onnxkiln.serving.http.errors import HTTPError
from onnxkiln.serving.http.layout import Found
from onnxkiln.serving.http.metrics import Metrics
from onnxkiln.serving.http.settings import ServerSettings
from onnxkiln.serving.http.versions import Background, Open, S, Version, log

_WATCH_SECONDS = 0.5
# A file may be replaced by deleting it first. Its open model serves on for this long.
_MISSING_SECONDS = 3.0


class Repository(Generic[S]):
    """`find` lists the models, given the data files of those that have been read."""

    def __init__(
        self,
        settings: ServerSettings,
        metrics: Metrics,
        find: Callable[[ServerSettings, Mapping[str, Iterable[str]]], Found],
        open_: Open[S],
    ) -> None:
        self.models: dict[str, dict[str, Version[S]]] = {}  # By name, then by version.
        self._defaults: dict[str, Version[S]] = {}
        self._preloaded: list[Version[S]] = []
        self._may_fail = False
        self._find, self._open = find, open_
        self._settings = settings
        self._metrics = metrics
        self._broadcast = Broadcast(settings.shared_folder)
        self._background = Background()
        self._scanning = asyncio.Lock()
        self._scanned = 0.0

    async def start(self, *, preload: bool, may_fail: bool = False) -> None:
        """With `may_fail`, the server does not wait for a model that has failed to preload."""
        self._may_fail = may_fail
        await self.scan()
        if preload:
            self._preloaded = [self._default(name) for name in self.models]
            for version in self._preloaded:
                version.refresh()
        self._watcher = asyncio.create_task(self._watch())

    async def stop(self) -> None:
        self._watcher.cancel()
        self._background.stopping.set()
        for version in self.versions():
            self._background.start(version.unload())
        await self._background.finish()

    @property
    def ready(self) -> bool:
        """Whether every model that was to load at the start has loaded."""
        return all(version.has_loaded for version in self._preloaded)

    def versions(self) -> list[Version[S]]:
        return [version for versions in self.models.values() for version in versions.values()]

    async def find(self, name: str, number: str | None = None) -> Version[S]:
        if name not in self.models or (number and number not in self.models[name]):
            await self.scan()
        if name not in self.models:
            known = f", only {listed(sorted(self.models)[:20])}" if self.models else ""
            raise HTTPError(
                f'there is no model "{name:.200}"{known}',
                HTTPStatus.NOT_FOUND,
                field="model",
                code="model_not_found",
            )
        if not number:
            return self._default(name)
        if number not in self.models[name]:
            known = ", ".join(sorted(self.models[name], key=int))
            raise HTTPError(
                f'model "{name}" has no version "{number:.40}", only {known}', HTTPStatus.NOT_FOUND
            )
        return self.models[name][number]

    async def load(self, name: str) -> None:
        await self.scan()
        await self.find(name)
        self._broadcast.send("load", name)
        version = self._newest(name)
        await self._load(name)
        if version.failure:
            raise HTTPError(version.failure)

    async def unload(self, name: str) -> None:
        await self.find(name)
        self._broadcast.send("unload", name)
        await self._unload(name)

    async def scan(self) -> None:
        """List the folder. Callers that arrive during one scan share the next."""
        asked = time.monotonic()
        async with self._scanning:
            if self._scanned > asked:
                return
            self._scanned = time.monotonic()
            data = {version.file.source: version.data_paths for version in self.versions()}
            self._update(await self._background.in_thread(lambda: self._find(self._settings, data)))

    def apply_commands(self) -> None:
        for action, name in self._broadcast.receive():
            self._background.start(self._load(name) if action == "load" else self._unload(name))

    def measure_queues(self) -> None:
        for version in self.versions():
            version.report_queue(version.queue_depth)

    def _newest(self, name: str) -> Version[S]:
        return self.models[name][max(self.models[name], key=int)]

    def _default(self, name: str) -> Version[S]:
        """The highest version. While that is not yet open, the one before it serves on."""
        newest = self._newest(name)
        former = self._defaults.get(name)
        if former and former.served and not newest.served:
            newest.refresh()
            return former
        self._defaults[name] = newest
        return newest

    async def _load(self, name: str) -> None:
        if name in self.models:
            for version in self.models[name].values():
                version.withdrawn = False
            await self._newest(name).reload()

    async def _unload(self, name: str) -> None:
        versions = list(self.models.get(name, {}).values())
        for version in versions:
            version.withdrawn = True
        for version in versions:
            await version.unload()

    def _update(self, files: Found) -> None:
        now = time.monotonic()
        for (name, number), file in files.items():
            versions = self.models.setdefault(name, {})
            if number not in versions:
                versions[number] = Version(
                    name, number, file, self._open, self._settings, self._metrics, self._background
                )
            version = versions[number]
            if version.served and version.file == file:  # Not while it is still being written.
                version.refresh()
            version.file, version.last_seen = file, now
        for version in self.versions():
            if now - version.last_seen > (_MISSING_SECONDS if version.served else 0):
                self._forget(version)

    def _forget(self, version: Version[S]) -> None:
        del self.models[version.name][version.number]
        if not self.models[version.name]:
            del self.models[version.name]
        self._preloaded = [each for each in self._preloaded if each is not version]
        version.report_queue(0)
        self._background.start(version.unload())

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            try:
                await self.scan()
                self.apply_commands()
                self.measure_queues()
                self._unload_idle()
                if self._may_fail:
                    self._preloaded = [each for each in self._preloaded if not each.failure]
                for version in self._preloaded:
                    if not version.has_loaded:
                        version.refresh()
            except OSError as error:
                log.error("cannot look for changed models: %s", error)

    def _unload_idle(self) -> None:
        timeout = self._settings.idle_timeout
        for version in self.versions() if timeout else ():
            served = version.served
            if served is None or served.users or version.loading:
                continue
            if time.monotonic() - served.last_used > timeout:
                self._background.start(version.unload())
