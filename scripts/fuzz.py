"""A long run of the differential tests, which can be stopped and taken up again.

    python scripts/fuzz.py run FOLDER --graphs 20000
    python scripts/fuzz.py tally FOLDER
    python scripts/fuzz.py retry FOLDER      # the seeds that failed or crashed, after a fix
    python scripts/fuzz.py show SEED...      # shrinks a failure, and prints it

FOLDER/log.jsonl gets a line for each seed, and a later line for a seed replaces an earlier one.
Each chunk of seeds runs in a process of its own, so a crash costs one graph.
"""

import argparse
import collections
import faulthandler
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENBLAS_NUM_THREADS"] = "1"
sys.path.insert(0, str(Path(__file__).parents[1]))

CHUNK = 250
CPU_SECONDS_A_GRAPH = 60
FAULTS = ("failed", "crashed")
# These say nothing about onnxkiln, so they do not count as graphs that were run.
VOID = ("invalid", "peer crashed")


def read_log(folder: Path) -> dict[int, dict]:
    log = folder / "log.jsonl"
    lines = log.read_text().splitlines() if log.exists() else []
    return {entry["seed"]: entry for entry in map(json.loads, lines)}


def record(folder: Path, **entry: object) -> None:
    with (folder / "log.jsonl").open("a") as log:
        print(json.dumps(entry), file=log)


def work(seeds: list[int]) -> None:
    """Print a line as each seed starts, and another as it ends."""
    from tests.differential.cases import CPUS, seeded_case
    from tests.differential.trial import try_case

    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, chain=True)
    for seed in seeds:
        entry = {"seed": seed, "cpu": CPUS[seed % len(CPUS)]}
        print(json.dumps(entry), flush=True)
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS_A_GRAPH)
        print(json.dumps(entry | try_case(seeded_case(seed))._asdict()), flush=True)


def run_chunk(folder: Path, seeds: list[int]) -> list[int]:
    """Run seeds until they end or one crashes. Returns those that are left."""
    command = [sys.executable, __file__, "work", *map(str, seeds)]
    errors, entry = folder / f"errors-{os.getpid()}.txt", None
    with (
        errors.open("w") as stderr,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, text=True) as child,
    ):
        for line in child.stdout:
            if line.startswith("{") and "outcome" in (entry := json.loads(line)):
                record(folder, **entry)
    said = errors.read_text()
    errors.unlink()
    if entry is None:
        print(f"The chunk did not start, and will be tried again:\n{said}", flush=True)
        time.sleep(20)
        return seeds
    if "outcome" not in entry:
        trace = said.rpartition("Current thread")[2].partition("Extension modules")[0]
        in_peer = "onnxruntime" in "".join(trace.splitlines()[:2])
        detail = f"{trace.strip()[:2000]}\nstatus {child.returncode}"
        record(folder, **entry, outcome="peer crashed" if in_peer else "crashed", detail=detail)
    return seeds[seeds.index(entry["seed"]) + 1 :]


def run(folder: Path, graphs: int, first: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    while True:
        log = read_log(folder)
        missing = graphs - sum(entry["outcome"] not in VOID for entry in log.values())
        if missing <= 0:
            return
        start = max(log, default=first - 1) + 1
        run_chunk(folder, list(range(start, start + min(CHUNK, missing))))


def retry(folder: Path) -> None:
    seeds = [seed for seed, entry in read_log(folder).items() if entry["outcome"] in FAULTS]
    while seeds:
        seeds = run_chunk(folder, seeds)


def tally(folder: Path) -> int:
    """Print the faults, and the outcomes by instruction set. Returns the number of faults."""
    entries = read_log(folder).values()
    counts = collections.defaultdict(collections.Counter)
    for entry in entries:
        counts[entry["cpu"]][entry["outcome"]] += 1
    faults = [entry for entry in entries if entry["outcome"] in FAULTS]
    for entry in faults:
        gist = entry["detail"].strip().splitlines()[-1][:160]
        print(entry["seed"], entry["outcome"], entry.get("route", ""), gist)
    for cpu, outcomes in sorted(counts.items()):
        print(
            f"{cpu}:", ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common())
        )
    print(sum(entry["outcome"] not in VOID for entry in entries), "graphs were run")
    return len(faults)


def show(seeds: list[int]) -> None:
    from tests.differential.cases import seeded_case
    from tests.differential.shrink import shrink

    for seed in seeds:
        case, verdict = shrink(seeded_case(seed))
        print(f"\nSeed {seed}: {' '.join(verdict)}\n{case}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name in ("run", "tally", "retry"):
        commands.add_parser(name).add_argument("folder", type=Path)
    for name in ("show", "work"):
        commands.add_parser(name).add_argument("seeds", type=int, nargs="+")
    commands.choices["run"].add_argument("--graphs", type=int, default=20_000)
    commands.choices["run"].add_argument("--first", type=int, default=0, help="the first seed")
    arguments = vars(parser.parse_args())
    command = {"run": run, "tally": tally, "retry": retry, "show": show, "work": work}
    name = arguments.pop("command")
    outcome = command[name](**arguments)
    return bool(tally(arguments["folder"]) if name in ("run", "retry") else outcome)


if __name__ == "__main__":
    sys.exit(main())
