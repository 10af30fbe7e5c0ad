"""Starts a Ray that keeps to this machine, or joins a cluster."""

import logging
import os
import secrets
import site
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from onnxkiln.base.cpu import usable_cores
from onnxkiln.base.errors import KilnError

_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name this works everywhere: listen on loopback, and do not look for a route out.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
# Ray would keep its token in the home folder, on which its processes will not agree. It reads the
# token once in a process, so every start uses the same.
_TOKEN = secrets.token_hex(32)
_HOME = "USERPROFILE" if os.name == "nt" else "HOME"


@contextmanager
def local_ray(cores: int | None = None, object_store_memory: int | None = None) -> Iterator[None]:
    """Run Ray on loopback for the block, with no dashboard, statistics or probes of the host.

    A plain `ray.init()` asks the cloud metadata services who its host is, even with statistics
    off, unless the home folder has a `ray_bootstrap_config.yaml`. So Ray's own processes get a
    temporary home with such a file, and its workers get the real one back.
    """
    has_token = os.environ.keys() & {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"}
    variables = _QUIET if has_token else {**_QUIET, "RAY_AUTH_TOKEN": _TOKEN}
    with tempfile.TemporaryDirectory(prefix="onnxkiln-ray-") as home, _environment(variables):
        import ray
        from ray._private import ray_constants

        if ray.is_initialized():
            raise KilnError("Ray is already running in this process. Use that one, or shut it down")
        # Ray reads the variable when it is imported, which may have happened already.
        clustered, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        real_home = {"env_vars": {_HOME: str(Path.home())}}
        try:
            with _environment({_HOME: home, "PYTHONUSERBASE": site.getuserbase()}):
                ray.init(
                    address="local",
                    num_cpus=cores or usable_cores(),
                    resources={"TPU": 0},  # Describing a TPU would ask the metadata service too.
                    object_store_memory=object_store_memory,
                    include_dashboard=False,
                    runtime_env=real_home,
                    logging_level=logging.ERROR,
                )
            yield
        finally:
            ray.shutdown()
            ray_constants.ENABLE_RAY_CLUSTER = clustered


@contextmanager
def joined_ray(address: str) -> Iterator[None]:
    import ray

    try:
        ray.init(address=address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise KilnError(f"cannot join a Ray cluster at {address}: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
