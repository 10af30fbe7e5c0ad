"""`onnxkiln doctor`."""

from onnxkiln.cli.arguments import CacheDir, Json
from onnxkiln.cli.printing import describe_bytes, describe_entries, print_json, print_sections


def command(cache_dir: CacheDir = None, as_json: Json = False) -> None:
    """Show the CPU, the usable targets and providers, the cache, and what looks wrong."""
    from onnxkiln.tools.doctor import doctor

    found = doctor(cache_dir=cache_dir)
    if as_json:
        print_json(found)
        return
    cache = found.cache
    entries = describe_entries(cache.entries)
    limit = "" if cache.limit is None else f" of {describe_bytes(cache.limit)}"
    print_sections(
        {
            "versions": [f"{name} {it or 'is missing'}" for name, it in found.versions.items()],
            "system": [found.system],
            "CPU": [f"{found.cpu} ({' '.join(found.cpu_features) or 'no vector instructions'})"],
            "cores": [str(found.cores)],
            "GPUs": found.gpus,
            "targets": [f"{name}: {it.reason or 'usable'}" for name, it in found.targets.items()],
            "providers": found.providers,
            "cache": [cache.path, f"{entries}, {describe_bytes(cache.bytes)}{limit}"],
            "problems": found.problems or ["none"],
        }
    )
