"""The cache's key: everything that decides what preparing makes, except the CPU or device.

Those are the target's facts. They are kept in the entry, because near misses can be hits.
"""

from collections.abc import Sequence

from onnxkiln.base.options import Options, encode_options
from onnxkiln.store.digests import digest_of, digest_of_json
from onnxkiln.store.release import code_digest, library_versions


def entry_key(source_digest: str, options: Options, targets: Sequence[str]) -> str:
    return digest_of_json(
        [source_digest, options_digest(options), targets, code_digest(), library_versions()]
    )


def options_digest(options: Options) -> str:
    fields, sample_values = encode_options(options)
    for name in ("target", "cpu", "require_device"):
        del fields[name]
    return digest_of_json([fields, digest_of(sample_values)])
