"""Every call that differs between operating systems. Those for macOS have never run."""

import ctypes
import mmap
import os
import stat
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

if sys.platform == "win32":
    import _winapi
    import msvcrt

    _seeking = threading.Lock()
else:
    import fcntl

RENAMES_OPEN_FOLDERS = sys.platform != "win32"
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

_SHARE_EVERYTHING = 0x7
_WINDOWS_TICKS_BEFORE_1970 = 116_444_736 * 10**9
_MEM_RESERVE_AND_COMMIT, _MEM_RELEASE = 0x3000, 0x8000
_PAGE_NOACCESS, _PAGE_READWRITE, _PAGE_EXECUTE_READ = 0x01, 0x04, 0x20
_ENDLESS = 2**60  # ctypes keeps a type for each length of array for ever, so all get this length.
_WINDOWS_FUNCTIONS = {
    "sched_yield": ("kernel32", "SwitchToThread"),
    "__chkstk": ("ntdll", "__chkstk"),
}
# push rbx; mov eax, ecx; mov ecx, edx; cpuid; eax, ebx, ecx and edx to [r8]; pop rbx; ret
_CPUID = bytes.fromhex("53 89c8 89d1 0fa2 418900 41895804 41894808 4189500c 5b c3")
_XGETBV = bytes.fromhex("31c9 0f01d0 c3")  # xor ecx, ecx; xgetbv; ret


class Usage(NamedTuple):
    cpu_ticks: int
    private_bytes: int


def user_cache_folder() -> Path:
    """The platform's usual place. Importing platformdirs would add a fifth to a warm start."""
    if sys.platform == "win32":
        folder = os.environ.get("LOCALAPPDATA") or "~/AppData/Local"
    elif sys.platform == "darwin":
        folder = "~/Library/Caches"
    else:
        folder = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    try:
        return Path(folder).expanduser()
    except RuntimeError:  # A user with no home, as in some containers.
        return Path("/nonexistent")


def user_temporary_folder() -> Path:
    """A temporary folder that is the same for all of this user's processes. Raises OSError."""
    import tempfile

    user = "" if sys.platform == "win32" else f"-{os.geteuid()}"  # Windows has one for each user.
    folder = Path(tempfile.gettempdir(), f"onnxkiln{user}")
    folder.mkdir(0o700, exist_ok=True)
    if not is_trusted(folder.lstat()) or folder.is_symlink():
        raise PermissionError(f"{folder} belongs to another user")
    return folder


def is_trusted(status: os.stat_result) -> bool:
    """Say whether this user or root owns a file, and strangers cannot change it."""
    if sys.platform == "win32":
        return True
    return not owned_by_stranger(status) and not status.st_mode & stat.S_IWOTH


def owned_by_stranger(status: os.stat_result) -> bool:
    return sys.platform != "win32" and status.st_uid not in (0, os.geteuid())


_mappings: weakref.WeakValueDictionary[int, mmap.mmap] = weakref.WeakValueDictionary()
_RELEASE_SECONDS = 0.01


def map_file(path: Path) -> memoryview:
    """Map a file read-only. The mapping ends when the last view of it is dropped."""
    with open(path, "rb", opener=open_renamable) as file:
        if os.fstat(file.fileno()).st_size == 0:
            return memoryview(b"")
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    _mappings[id(mapping)] = mapping
    return memoryview(mapping)


def release_mapped_pages() -> None:
    """Take the pages of all mapped files out of this process. They stay in the system's cache."""
    if sys.platform != "win32":
        for reference in _mappings.valuerefs():
            if (mapping := reference()) is not None:
                mapping.madvise(mmap.MADV_DONTNEED)


@contextmanager
def reading_files_once() -> Iterator[None]:
    """For work that goes through mapped files once, and so should not hold them whole."""
    done = threading.Event()

    def release() -> None:
        while not done.wait(_RELEASE_SECONDS):
            release_mapped_pages()

    thread = threading.Thread(target=release, name="onnxkiln-release", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        release_mapped_pages()


def open_renamable(path: str | Path, flags: int = os.O_RDONLY) -> int:
    """Open for reading. By default, Windows lets nobody rename a file that is open."""
    if sys.platform == "win32":
        rights = _winapi.GENERIC_READ, _SHARE_EVERYTHING
        handle = _winapi.CreateFile(os.fspath(path), *rights, 0, _winapi.OPEN_EXISTING, 0, 0)
        return msvcrt.open_osfhandle(handle, flags)
    return os.open(path, flags)


def read_at(descriptor: int, offset: int, length: int) -> bytes:
    """Read without the descriptor's position, which threads and forks share."""
    if sys.platform == "win32":
        with _seeking:
            os.lseek(descriptor, offset, os.SEEK_SET)
            return os.read(descriptor, length)
    return os.pread(descriptor, length, offset)


def replace_file(new: Path, path: Path) -> None:
    """Put a file in another's place. A process that has the old one mapped or loaded keeps it."""
    if sys.platform != "win32":
        new.replace(path)
        return
    # Windows can rename such a file but not delete it, so it waits for a later call.
    try:
        new.replace(path)
    except PermissionError:
        if not path.is_file():
            raise
        set_aside(path)
        new.replace(path)
    remove_set_aside(path)


def set_aside(path: Path) -> Path:
    """Give a file a hidden name in its folder."""
    return path.rename(path.with_name(f".{path.name}.{os.urandom(4).hex()}.old"))


def remove_set_aside(path: Path) -> None:
    """Delete the files that were set aside from this path, except those that Windows has in use."""
    for sibling in path.parent.glob(".*.old"):
        if sibling.name[: -len("01234567.old")] == f".{path.name}.":
            with suppress(OSError):
                sibling.unlink()


def change_time(path: Path, status: os.stat_result) -> int:
    """When a file or its metadata last changed, in nanoseconds. No ordinary program sets this."""
    if sys.platform == "win32":  # There, `st_ctime` is when the file was made.
        times = (ctypes.c_int64 * 5)()  # FILE_BASIC_INFO
        with open(path, "rb", opener=open_renamable) as file:
            handle = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno()))
            ctypes.WinDLL("kernel32").GetFileInformationByHandleEx(handle, 0, times, 40)
        return (times[3] - _WINDOWS_TICKS_BEFORE_1970) * 100 if times[3] else status.st_mtime_ns
    return status.st_ctime_ns


def sync_in_background(paths: Sequence[Path]) -> None:
    """Start what `sync` would wait for. Not on Windows, where open files hold their folder."""

    def run() -> None:
        for path in paths:
            with suppress(OSError):
                sync(path)

    if sys.platform != "win32":
        threading.Thread(target=run, name="onnxkiln-sync", daemon=True).start()


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    is_folder = path.is_dir()
    if sys.platform == "win32" and is_folder:
        return
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not is_folder:  # Some file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def hold(path: Path) -> int:
    """Mark a file as in use, until the returned descriptor is closed or the process ends."""
    descriptor = os.open(path, os.O_RDONLY)
    if sys.platform != "win32":
        with suppress(OSError):  # A file system without locks.
            fcntl.flock(descriptor, fcntl.LOCK_SH)
    return descriptor


@contextmanager
def unless_held(path: Path) -> Iterator[None]:
    """Keep `hold` waiting for the block, or raise BlockingIOError if the file is held.

    Windows refuses to rename a folder that has an open file in it, so there the file is only tried.
    """
    if sys.platform == "win32":
        try:  # It opens without sharing only if nobody else has it open.
            access = _winapi.GENERIC_READ, 0, 0, _winapi.OPEN_EXISTING, 0, 0
            _winapi.CloseHandle(_winapi.CreateFile(os.fspath(path), *access))
        except FileNotFoundError:
            pass
        except PermissionError as error:
            raise BlockingIOError(str(error)) from None
        yield
        return
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o644)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def keep_for_ever(thing: object) -> None:
    """Never free this, not even when the interpreter shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


def after_fork(callback: Callable[[], object]) -> None:
    """Call this in every forked child, where there is such a thing."""
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=callback)


def python_executable() -> str | None:
    """Find the interpreter. Servers that embed Python put themselves in `sys.executable`."""
    if getattr(sys, "frozen", False):
        return None
    if Path(sys.executable or "").name.lower().startswith("python"):
        return sys.executable
    names = ("bin/python{}.{}".format(*sys.version_info), "python.exe", "Scripts/python.exe")
    found = (Path(sys.exec_prefix, name) for name in names)
    return next((str(path) for path in found if path.exists()), sys.executable or None)


def become_expendable() -> None:
    """Die with the parent, and be the first to go when memory runs out."""
    if sys.platform == "linux":
        import signal

        set_parent_death_signal = 1
        ctypes.CDLL(None).prctl(set_parent_death_signal, ctypes.c_ulong(signal.SIGKILL))
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")


def return_freed_memory() -> None:
    """Hand the C heap's free pages back, so that one phase's peak does not add to the next."""
    if sys.platform == "linux":
        with suppress(AttributeError):  # Only glibc has it.
            ctypes.CDLL(None).malloc_trim(0)


def keep_heap_small() -> None:
    """For a process of our own. glibc would keep up to 64 MiB of freed tensors in each heap."""
    if sys.platform == "linux":
        with suppress(AttributeError):
            for setting in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
                ctypes.CDLL(None).mallopt(setting, 4 << 20)


def usage_of(pid: int) -> Usage | None:
    """Read what another process has used, where the system tells."""
    if sys.platform != "linux":  # Wine shows its host's /proc, where that number is a stranger's.
        return None
    try:
        after_name = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        resident, shared = map(int, Path(f"/proc/{pid}/statm").read_text().split()[1:3])
        return Usage(sum(map(int, after_name[11:15])), (resident - shared) * mmap.PAGESIZE)
    except (OSError, ValueError):
        return None


def total_memory() -> int | None:
    """The machine's memory, or a cgroup's limit if that is lower."""
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which starts with its own size.
        return status[1] if ctypes.WinDLL("kernel32").GlobalMemoryStatusEx(status) else None
    sizes = [os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE]
    for folder in cgroups("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                sizes.append(int((folder / name).read_bytes()))
    return min(sizes)


def cgroups(controller: str, root: Path = Path("/")) -> Iterator[Path]:
    """The folders of this process's cgroup and of those above it. The limits of each one apply.

    A container may see its own cgroup at the top, and then the others do not exist.
    """
    try:
        lines = os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines()
    except OSError:
        return
    for _, controllers, own in (line.split(":", 2) for line in lines):
        if not controllers or controller in controllers.split(","):  # Version 2, or version 1.
            top, path = root / "sys/fs/cgroup" / (controllers and controller), Path(own.lstrip("/"))
            yield from (top / each for each in (path, *path.parents) if ".." not in each.parts)


def sysctl(name: str) -> str:
    """One of macOS's facts about the machine. It is "" if missing, or if it is a flag of 0."""
    text = ctypes.create_string_buffer(1024)
    size = ctypes.c_size_t(len(text))
    ctypes.CDLL(None).sysctlbyname(name.encode(), text, ctypes.byref(size), None, ctypes.c_size_t())
    return text.value.decode()


def c_function(name: str) -> int:
    """The address of a function of the C library, of its maths library, or of Python's C API."""
    if name.startswith("Py"):
        library: ctypes.CDLL = ctypes.pythonapi
    elif sys.platform == "win32":
        home, name = _WINDOWS_FUNCTIONS.get(name, ("ucrtbase", name))
        library = ctypes.CDLL(home)
    else:
        library = ctypes.CDLL(None)
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0


def private_pages(length: int, huge: bool = False) -> memoryview:
    """Zeroed memory that starts a page, and lasts as long as any view of it. Raises OSError."""
    if sys.platform == "win32":
        # Windows never lets the pages of an anonymous `mmap` become executable.
        kernel32, size = ctypes.WinDLL("kernel32", use_last_error=True), ctypes.c_size_t
        kernel32.VirtualAlloc.restype = ctypes.c_void_p
        start = kernel32.VirtualAlloc(None, size(length), _MEM_RESERVE_AND_COMMIT, _PAGE_READWRITE)
        if not start:
            raise ctypes.WinError(ctypes.get_last_error())
        pages = (ctypes.c_char * _ENDLESS).from_address(start)
        free = kernel32.VirtualFree, ctypes.c_void_p(start), size(0), _MEM_RELEASE
        weakref.finalize(pages, *free).atexit = False  # Workers outlive the interpreter.
        return memoryview(pages).cast("B")[:length]
    mapping = mmap.mmap(-1, length, access=mmap.ACCESS_COPY)
    if huge and sys.platform == "linux":
        with suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(mapping)


def address_of(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def protect(pages: memoryview, *, executable: bool) -> None:
    """Let whole pages be read and run but not written, or else make any use of them fault."""
    start, length = ctypes.c_void_p(address_of(pages)), ctypes.c_size_t(len(pages))
    if sys.platform == "win32":
        rights, before = _PAGE_EXECUTE_READ if executable else _PAGE_NOACCESS, ctypes.c_uint32()
        kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
        if not kernel32.VirtualProtect(start, length, rights, ctypes.byref(before)):
            raise ctypes.WinError(ctypes.get_last_error())
        return
    rights = mmap.PROT_READ | mmap.PROT_EXEC if executable else 0
    if ctypes.CDLL(None, use_errno=True).mprotect(start, length, rights):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    if executable:
        _flush_instructions(address_of(pages), len(pages))


def windows_cpuid() -> tuple[Callable[[int, int], list[int]], int]:
    """x86's CPUID instruction as a function, and XCR0's value. Windows has no call for them."""
    code = private_pages(mmap.PAGESIZE)
    code[: len(_CPUID)], code[64 : 64 + len(_XGETBV)] = _CPUID, _XGETBV
    protect(code, executable=True)

    def cpuid(leaf: int, subleaf: int) -> list[int]:
        words, word = (ctypes.c_uint32 * 4)(), ctypes.c_uint32
        ctypes.CFUNCTYPE(None, word, word, ctypes.c_void_p)(address_of(code))(leaf, subleaf, words)
        return list(words)

    has_xgetbv = cpuid(1, 0)[2] >> 27 & 1
    return cpuid, ctypes.CFUNCTYPE(ctypes.c_uint32)(address_of(code) + 64)() if has_xgetbv else 0


def _flush_instructions(address: int, length: int) -> None:
    """Have the cores fetch code that was just written. Arm's instruction caches do not notice."""
    start = ctypes.c_void_p(address)
    if sys.platform == "darwin":
        ctypes.CDLL(None).sys_icache_invalidate(start, ctypes.c_size_t(length))
    elif sys.platform == "linux" and os.uname().machine == "aarch64":
        # Without libgcc there is still the kernel, which flushes a page that becomes executable.
        with suppress(OSError):
            ctypes.CDLL("libgcc_s.so.1")["__clear_cache"](start, ctypes.c_void_p(address + length))


def utf8_path(path: Path | str) -> str:
    """Spell a path for a library or a process that encodes it as UTF-8, whatever our locale."""
    return os.fsencode(path).decode(errors="surrogateescape")


def local_name(name: str) -> str:
    """Spell a file's name, such as one that a model holds, so that an ASCII locale can open it."""
    try:
        return os.fsdecode(os.fsencode(name))
    except UnicodeEncodeError:
        return os.fsdecode(name.encode(errors="surrogateescape"))
