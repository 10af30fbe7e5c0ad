"""The process that prepares models for the preloaded library. `c/cache.c` runs this as a script.

`worker.py one JOB` does one job while the program waits. `worker.py all QUEUE` leaves the program
at once, and does jobs until none is left. Its standard input is the queue's lock file, locked.
"""

import os
import sys


def _detach() -> None:
    """Stop being the program's child, and let go of its files, such as the pipes of its output."""
    if os.fork():
        os._exit(0)
    os.setpgid(0, 0)
    os.nice(10)
    os.chdir("/")
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))


def _main(mode: str, place: str) -> None:
    if mode == "all":
        _detach()
    import json
    import site
    from pathlib import Path

    sys.path[:] = os.environ["ONNXKILN_EXEC_PATH"].split(os.pathsep)
    site.main()  # It was started without site, so that it could detach sooner.
    # The processes that prepare a model are not part of the program.
    options = json.loads(os.environ.pop("ONNXKILN_EXEC_OPTIONS"))
    from onnxkiln.launching.exports import do_job, drain

    if mode == "all":
        drain(Path(place), options, lock=0)
    else:
        do_job(Path(place), options)


if __name__ == "__main__":
    _main(*sys.argv[1:])
