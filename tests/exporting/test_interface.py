"""The C interface, from C: on this machine under a leak checker, and on others under emulators."""

import re
import shutil
import struct

import pytest

import onnxkiln
from onnxkiln.base.cpu import host_cpu, resolve_cpu
from tests.support.decoders import decoder
from tests.support.exports import C_TESTS, compile_c, run, under_valgrind
from tests.support.models import build
from tests.support.wine import TOOLS, wine

pytestmark = pytest.mark.system

HOST_TEST = C_TESTS.with_name("host_test.c")


@pytest.fixture(scope="module")
def c_tests(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("c")
    return compile_c(C_TESTS, folder / "tests", tiny), tiny.weights, folder / "spare"


def emulator(name):
    if not (TOOLS / "arm" / name).exists():
        pytest.skip("run .ci/arm-setup first")
    return TOOLS / "arm" / name


def test_the_best_build_is_picked_unless_another_is_named(tiny, c_tests):
    assert tiny.cpus == ("x86-64-v4", "x86-64-v3")
    best = next(name for name in tiny.cpus if resolve_cpu(name).runs_on(host_cpu()))
    assert run(*c_tests).strip() == best
    assert run(*c_tests, env={"ONNXKILN_CPU": "x86-64-v3"}).strip() == "x86-64-v3"


def test_nothing_leaks_and_no_access_strays(c_tests):
    assert under_valgrind(*c_tests).strip() == "x86-64-v3"  # Its CPU has no AVX-512.


def test_a_host_may_unload_the_library_and_overwrite_the_weights(tiny, tmp_path):
    shutil.copy(tiny.header, tmp_path)
    program = compile_c(shutil.copy(HOST_TEST, tmp_path), tmp_path / "host")
    assert run(program, tiny.library, shutil.copy(tiny.weights, tmp_path)) == ""


def test_a_cpu_that_is_too_old_gets_an_error(c_tests):
    said = run(emulator("qemu-x86_64"), "-cpu", "Nehalem", *c_tests)
    assert "this CPU cannot run tiny: the build for x86-64-v3 needs avx" in said


def test_a_library_needs_only_the_c_library_and_shows_only_its_interface(tiny):
    needed = re.findall(r"NEEDED.*\[(\w+)", run("readelf", "-d", tiny.library))
    assert "libc" in needed and set(needed) <= {"libc", "libm", "libpthread", "libdl"}
    shown = run("nm", "-D", "--defined-only", "-j", tiny.library).split()
    declared = re.findall(r"^\w.*?(\w*kiln_\w+)\(", tiny.header.read_text(), re.MULTILINE)
    assert sorted(shown) == sorted([*declared, "RegisterCustomOps"])


def test_one_program_links_two_models(tiny, tmp_path):
    model = build("(float[N] x) => (float[N] y) { y = Neg(x) }")
    other = onnxkiln.export(model, tmp_path, "other", cpu="x86-64-v3")
    (tmp_path / "two.c").write_text(
        r"""
        #include <stdio.h>
        #include "tiny.h"
        #include "other.h"
        int main(int count, char **paths) {
            kiln_model *a, *b, *mixed;
            kiln_result *result;
            float x = 3;
            kiln_tensor input = {"x", KILN_FLOAT32, 1, (int64_t[]){1}, &x};
            if (count != 3 || tiny_kiln_open(paths[1], 2, &a) || other_kiln_open(paths[2], 2, &b)
                || other_kiln_run(b, &input, 1, &result)) return 1;
            printf("%g\n", *(float *)other_kiln_outputs(result, NULL)->data);
            if (other_kiln_run(a, &input, 1, &result)) puts(other_kiln_error());
            if (tiny_kiln_open(paths[2], 1, &mixed)) puts(tiny_kiln_error());
        }"""
    )
    program = compile_c(tmp_path / "two.c", tmp_path / "two", tiny, other)
    answer, handle, weights = run(program, tiny.weights, other.weights).splitlines()
    assert answer == "-3"
    assert "belongs to another library" in handle and "same export" in weights


def test_on_arm_linux(export_for, tmp_path):
    made = export_for("linux", ["armv8-a", "armv8.2-a", "armv8.6-a"])
    program = compile_c(C_TESTS, tmp_path / "tests", made, target="aarch64-linux-gnu")
    cores = {"cortex-a53": "armv8-a", "neoverse-n1": "armv8.2-a", "max": "armv8.6-a"}
    for core, best in cores.items():
        qemu = emulator("qemu-aarch64"), "-cpu", core, "-L", TOOLS / "arm/root"
        assert run(*qemu, program, made.weights, tmp_path / "spare").strip() == best


def test_on_windows(export_for, tmp_path):
    made = export_for("windows", "x86-64-v3")
    assert {file.name for file in tmp_path.iterdir()} == {
        "tiny.dll",
        "tiny.h",
        "tiny.lib",
        "tiny.onnx",
        "tiny.weights",
    }
    program = compile_c(C_TESTS, tmp_path / "tests.exe", made, target="x86_64-windows-gnu")
    assert wine(program, "tiny.weights", "spare", cwd=tmp_path) == (0, "x86-64-v3\n")
    source = shutil.copy(HOST_TEST, tmp_path)
    host = compile_c(source, tmp_path / "host.exe", target="x86_64-windows-gnu")
    assert wine(host, "tiny.dll", "tiny.weights", cwd=tmp_path) == (0, "")


@pytest.mark.filterwarnings("ignore:.*not checked")
def test_streams_on_arm_and_on_windows(tmp_path):
    def stream_test(system, cpu, target):
        made = onnxkiln.export(decoder(), tmp_path / system, "decoder", system, cpu=cpu)
        program = made.library.with_name("test.exe")
        return compile_c(C_TESTS.with_name("stream_test.c"), program, made, target=target)

    qemu = emulator("qemu-aarch64"), "-L", TOOLS / "arm/root"
    program = stream_test("linux", "armv8-a", "aarch64-linux-gnu")
    assert run(*qemu, program, "decoder.weights", cwd=program.parent) == ""
    program = stream_test("windows", "x86-64-v3", "x86_64-windows-gnu")
    assert wine(program, "decoder.weights", cwd=program.parent) == (0, "")


def test_a_macos_library_has_the_right_structure(export_for):
    made = export_for("macos", None)
    data = made.library.read_bytes()
    magic, cpu, _, kind, count = struct.unpack_from("<5I", data)
    assert (made.library.name, magic, cpu, kind) == ("libtiny.dylib", 0xFEEDFACF, 0x100000C, 6)
    commands, at = [], 32
    for _ in range(count):
        command, size = struct.unpack_from("<2I", data, at)
        commands.append((command, data[at : at + size]))
        at += size

    def bodies(wanted):
        return [body for command, body in commands if command == wanted]

    own_name, libraries, signature, symbols, segment = 0xD, 0xC, 0x1D, 0x2, 0x19
    assert [body[24:].rstrip(b"\0") for body in bodies(own_name)] == [b"@rpath/libtiny.dylib"]
    assert [body[24:].rstrip(b"\0") for body in bodies(libraries)] == [
        b"/usr/lib/libSystem.B.dylib"
    ]
    assert bodies(signature)  # Apple's CPUs run no code without one.
    writable_code = 0b110
    assert all(body[60] & writable_code != writable_code for body in bodies(segment))
    start, length = struct.unpack_from("<2I", *bodies(symbols), 16)
    names = set(data[start : start + length].split(b"\0"))
    assert {b"_kiln_open", b"_tiny_kiln_run", b"_asinhf", b"_dlopen"} <= names
