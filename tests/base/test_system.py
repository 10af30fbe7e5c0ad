"""Calls that differ between operating systems. These tests also run on Windows."""

import ctypes
import gc
import os
import sys

import numpy as np

from onnxkiln.base import system
from onnxkiln.base.cpu import host_cpu
from onnxkiln.compiler.llvm.linker import link
from onnxkiln.compiler.llvm.machine import object_code
from onnxkiln.engine.memory import Executable


def test_a_mapped_file_can_be_replaced_and_its_reader_keeps_the_old_one(tmp_path):
    path, new = tmp_path / "model.kiln", tmp_path / "new"
    path.write_bytes(b"first")
    old = system.map_file(path)
    new.write_bytes(b"second")
    system.replace_file(new, path)
    assert (bytes(old), path.read_bytes()) == (b"first", b"second")
    del old
    system.replace_file(path.rename(new), path)
    assert list(tmp_path.iterdir()) == [path]


def test_private_pages_are_zeroed_and_live_as_long_as_a_view():
    tail = np.frombuffer(system.private_pages(1 << 20, huge=True), np.uint8)[-100:]
    gc.collect()
    tail += 1
    assert tail.sum() == 100


def test_the_machines_memory_is_known():
    assert system.total_memory() > 1 << 28


def test_only_linux_tells_what_a_process_has_used():
    """Under Wine, a stranger's idle process would pass for a child that hangs."""
    known = [system.usage_of(pid) is not None for pid in (1, os.getpid())]
    assert known[1] if sys.platform == "linux" else not any(known)


def test_code_with_a_large_stack_frame_and_many_arguments_runs():
    """Windows grows a stack a page at a time, and passes the fifth argument on it."""
    text = """define i64 @f(i64 %a, i64 %b, i64 %c, i64 %d, i64 %e) nounwind {
        %frame = alloca [500000 x i8]
        store volatile i64 %e, ptr %frame
        %loaded = load volatile i64, ptr %frame
        %difference = sub i64 %loaded, %a
        ret i64 %difference
    }"""
    code = Executable(link([object_code(text, host_cpu())], host_cpu()))
    assert ctypes.CFUNCTYPE(*[ctypes.c_int64] * 6)(code.start)(1, 2, 3, 4, 50) == 49
