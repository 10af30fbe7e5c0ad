"""The host's GPUs and the versions of their drivers, without starting any provider."""

import ctypes
import os
import platform
import re
import sys
from contextlib import suppress
from pathlib import Path

_DISPLAY_CLASS = r"SYSTEM\CurrentControlSet\Control\Class\{4d36e968-e325-11ce-bfc1-08002be10318}"


def gpus(vendor: str | None, root: Path = Path("/")) -> list[str]:
    """Describe the GPUs of one vendor that the host's driver reports and this process may see."""
    if vendor == "nvidia" and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        return _nvidia_from_proc(root) or _nvidia_from_nvml()
    if vendor == "amd" and os.environ.get("HIP_VISIBLE_DEVICES") not in ("", "-1"):
        nodes = root / "sys/class/kfd/kfd/topology/nodes"
        if (root / "dev/kfd").exists():
            versions = _matches(nodes, "*/properties", r"gfx_target_version ([1-9]\d*)")
            rocm = _matches(root, "opt/rocm/.info/version", r"(.+)")
            driver = ", ROCm ".join([_module_version(root / "sys/module/amdgpu"), *rocm])
            return [f"AMD GPU, gfx version {version}, driver {driver}" for version in versions]
    if vendor == "apple" and sys.platform == "darwin" and platform.machine() == "arm64":
        return [f"Apple silicon, macOS {platform.mac_ver()[0]}"]
    return []


def display_drivers(root: Path = Path("/")) -> list[str]:
    """Describe the graphics devices of any vendor, for providers that take whichever is there."""
    found = []
    if sys.platform == "win32":
        import winreg

        for number in range(16):
            adapter = rf"{_DISPLAY_CLASS}\{number:04}"
            with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, adapter) as key:
                name, version = (
                    winreg.QueryValueEx(key, f"Driver{it}")[0] for it in ("Desc", "Version")
                )
                found.append(f"{name}, driver {version}")
    for device in sorted(root.glob("sys/class/drm/renderD*/device")):
        model = "".join(_matches(device, "uevent", r"PCI_ID=(.+)"))
        found.append(f"GPU {model}, driver {_module_version(device / 'driver/module')}")
    return found


def _nvidia_from_proc(root: Path) -> list[str]:
    driver = root / "proc/driver/nvidia"
    if not any(root.glob("dev/nvidia[0-9]*")):  # A container sees the driver even with no device.
        return []
    models = _matches(driver, "gpus/*/information", r"Model:\s*(.+)")
    version = "".join(_matches(driver, "version", r"\s(\d+\.\d[\d.]*)\s"))
    if models and version:
        return [f"{model}, driver {version}" for model in models]
    return _nvidia_from_nvml() or [f"NVIDIA GPU, driver {version or 'unknown'}"]


def _nvidia_from_nvml() -> list[str]:
    """Windows, WSL and some sandboxes have the driver's library, and no files under /proc."""
    try:
        nvml = ctypes.CDLL("nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1")
    except OSError:
        return []
    if nvml.nvmlInit_v2():  # Each call returns 0 on success.
        return []
    version, name = ctypes.create_string_buffer(96), ctypes.create_string_buffer(96)
    device = ctypes.c_void_p()
    nvml.nvmlSystemGetDriverVersion(version, len(version))
    found: list[str] = []
    while not nvml.nvmlDeviceGetHandleByIndex_v2(len(found), ctypes.pointer(device)):
        nvml.nvmlDeviceGetName(device, name, len(name))
        found.append(f"{name.value.decode()}, driver {version.value.decode()}")
    nvml.nvmlShutdown()
    return found


def _module_version(module: Path) -> str:
    """A driver that comes with Linux has no version of its own."""
    return "".join(_matches(module, "version", r"(.+)")) or f"of Linux {platform.release()}"


def _matches(folder: Path, files: str, pattern: str) -> list[str]:
    found = []
    for path in sorted(folder.glob(files)):
        try:
            match = re.search(pattern, path.read_text(errors="replace"))
        except OSError:
            continue
        if match:
            found.append(match[1].strip())
    return found
