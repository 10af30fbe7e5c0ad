"""What we read about the host: its limits, and its CPU on systems that stand-ins play here."""

import functools
import os
import sys

import pytest

from onnxkiln.base import cpu, system
from onnxkiln.base.options import Options
from onnxkiln.targets import ort
from tests.support.sessions import python

MIB = 2**20


def limits(root, monkeypatch, membership, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    monkeypatch.setattr(system, "cgroups", functools.partial(system.cgroups, root=root))
    monkeypatch.setattr(cpu, "_quotas", functools.partial(cpu._quotas, root))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    return cpu.usable_cores(), system.total_memory() // MIB


def test_the_tightest_limit_of_a_service_and_its_slices_holds(tmp_path, monkeypatch):
    files = {
        "a.slice/cpu.max": "250000 100000",
        "a.slice/memory.max": "max",
        "a.slice/b:c.service/cpu.max": "max 100000",
        "a.slice/b:c.service/memory.max": 300 * MIB,
        "other.slice/cpu.max": "1000 100000",
    }
    assert limits(tmp_path, monkeypatch, "0::/a.slice/b:c.service", files) == (3, 300)


def test_version_1_has_a_cgroup_for_each_controller(tmp_path, monkeypatch):
    files = {
        "cpu/cpu.cfs_quota_us": -1,
        "cpu/cpu.cfs_period_us": 100000,
        "cpu/job/cpu.cfs_quota_us": 50000,
        "cpu/job/cpu.cfs_period_us": 100000,
        "memory/batch/memory.limit_in_bytes": 200 * MIB,
    }
    membership = "4:memory:/batch/7\n3:cpuset:/\n2:cpu,cpuacct:/job\n0::/"
    assert limits(tmp_path, monkeypatch, membership, files) == (1, 200)


@pytest.mark.parametrize("own", ["/", "/docker/c0ffee", "/../elsewhere"])
def test_a_container_sees_its_cgroup_at_the_top(tmp_path, monkeypatch, own):
    files = {"cpu.max": "400000 100000", "memory.max": 100 * MIB}
    assert limits(tmp_path, monkeypatch, f"0::{own}", files) == (4, 100)


@pytest.fixture
def become(monkeypatch):
    def forget():
        cpu.host_cpu.cache_clear()
        cpu.host_features.cache_clear()

    def become(platform, machine):
        ort.facts(Options())  # Libraries must be imported for the real system.
        monkeypatch.setattr(sys, "platform", platform)
        monkeypatch.delattr(os, "uname", raising=False)
        monkeypatch.setenv("PROCESSOR_ARCHITECTURE", machine)
        forget()

    yield become
    forget()


def test_on_windows_packed_weights_do_not_cross_to_another_cpu(become, monkeypatch):
    def facts(features):
        monkeypatch.setattr(cpu, "_listed_features", lambda: features)
        become("win32", "AMD64")
        return ort.facts(Options())

    laptop, server = facts("avx avx2 fma"), facts("avx avx2 fma avx512f amx-int8")
    assert cpu.host_cpu().triple == "x86_64-win32"
    assert ort.fits(server, server) and not ort.fits(server, laptop)


def test_macs_are_told_apart_without_llvm(become, monkeypatch):
    def describe(machine, **facts):
        monkeypatch.setattr(cpu, "sysctl", lambda name: facts.get(name.split(".")[-1], ""))
        become("darwin", machine)
        return cpu.host_cpu().name, ort.facts(Options())["cpu"]

    monkeypatch.setitem(sys.modules, "llvmlite.binding", None)
    assert describe("arm64", brand_string="Apple M1") == ("armv8.2-a", "aarch64-darwin Apple M1")
    m4 = describe("arm64", brand_string="Apple M4", FEAT_BF16="\x01", FEAT_I8MM="\x01")
    assert m4 == ("armv8.6-a", "aarch64-darwin Apple M4")
    intel = {"features": "FMA MOVBE POPCNT AVX1.0 F16C", "leaf7_features": "BMI1 AVX2 BMI2"}
    assert describe("x86_64", extfeatures="LZCNT", **intel)[0] == "x86-64-v3"


@pytest.mark.parametrize(
    ("flags", "level"),
    [
        ("fp asimd", "armv8-a"),
        ("fp asimd atomics asimddp", "armv8.2-a"),
        ("fp asimd atomics asimddp i8mm bf16", "armv8.6-a"),
    ],
)
def test_linux_names_for_arm_features_are_understood(become, monkeypatch, flags, level):
    monkeypatch.setattr(cpu, "_listed_features", lambda: flags)
    become("linux", "aarch64")
    assert cpu.host_cpu().name == level


def test_only_the_system_module_asks_to_be_told_of_forks():
    code = """
        import os, sys
        os.register_at_fork = lambda **_: print(sys._getframe(1).f_globals["__name__"])
        import onnxkiln.backend, onnxkiln.runtime.batching.batcher, onnxkiln.targets.ort
    """
    assert {name for name in python(code).split() if "onnxkiln" in name} == {"onnxkiln.base.system"}
