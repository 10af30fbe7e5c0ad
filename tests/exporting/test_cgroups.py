"""A library keeps to the limits of its container or service."""

import pytest

from onnxkiln.exporting.layout import layout_text
from onnxkiln.exporting.linking import SOURCES
from tests.support.exports import run

pytestmark = pytest.mark.system

MAIN = """
#include "cgroups.c"
int main(int count, char **arguments) {
    Resources limits = {64, 1000};
    apply_cgroups(arguments[1], &limits);
    printf("%d %d", (int)limits.cores, (int)limits.memory);
}
"""
NESTED = {
    "a.slice/cpu.max": "250000 100000",
    "a.slice/memory.max": "max",
    "a.slice/b:c.service/cpu.max": "max 100000",
    "a.slice/b:c.service/memory.max": 300,
    "other.slice/cpu.max": "1000 100000",
}
VERSION_1 = {
    "cpu/cpu.cfs_quota_us": -1,
    "cpu/cpu.cfs_period_us": 100000,
    "cpu/job/cpu.cfs_quota_us": 50000,
    "cpu/job/cpu.cfs_period_us": 100000,
    "memory/memory.limit_in_bytes": 2**63 - 4096,
    "memory/batch/memory.limit_in_bytes": 200,
}
AT_THE_TOP = {"cpu.max": "400000 100000", "memory.max": 100, "../elsewhere/memory.max": 1}


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cgroups")
    (folder / "main.c").write_text(MAIN)
    (folder / "layout.h").write_text(layout_text())
    checks = "-fsanitize=address,undefined", "-fno-sanitize-recover"
    run("cc", *checks, f"-I{SOURCES}", "-I.", "main.c", "-o", "main", cwd=folder)
    return folder / "main"


@pytest.mark.parametrize(
    ("membership", "files", "limits"),
    [
        ("0::/a.slice/b:c.service", NESTED, "3 300"),
        ("4:memory:/batch/7\n3:cpuset:/\n2:cpuacct,cpu:/job\n0::/", VERSION_1, "1 200"),
        ("0::/", AT_THE_TOP, "4 100"),
        ("0::/docker/c0ffee", AT_THE_TOP, "4 100"),
        ("0::/../elsewhere", AT_THE_TOP, "4 100"),
        ("\n:\n1:,:\n0::" + "/long" * 2000, {}, "64 1000"),
    ],
    ids=["nested", "version 1", "top", "hidden", "outside", "nonsense"],
)
def test_the_tightest_limit_holds(program, tmp_path, membership, files, limits):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert run(program, tmp_path) == limits
