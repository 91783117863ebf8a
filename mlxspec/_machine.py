"""What this computer offers: cores, memory, power and a place for caches."""

import math
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import mlx.core as mx


def _cgroup(name: str) -> list[int]:
    """A container's limit, or nothing where there is none."""
    try:
        return [int(word) for word in Path("/sys/fs/cgroup", name).read_text().split()]
    except (OSError, ValueError):
        return []


def cores() -> int:
    """Cores that this process may use."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0))
    quota = _cgroup("cpu.max")
    return min(allowed, math.ceil(quota[0] / quota[1])) if quota else allowed


def memory() -> int:
    """Bytes of physical memory that this process may use."""
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *_cgroup("memory.max")])


def memory_in_words(nbytes: int) -> str:
    """Every size is given in GB. A machine's memory is sold in GiB, so that figure follows."""
    return f"{nbytes / 1e9:.1f} GB ({nbytes / 2**30:.0f} GiB)"


def gpu_memory() -> int | None:
    """Bytes that macOS lets the GPU keep resident, or None off Metal."""
    size = mx.device_info().get("max_recommended_working_set_size")
    return None if size is None else int(size)


def chip() -> str:
    """The processor's name, such as "Apple M2 Max"."""
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return str(mx.device_info().get("device_name", platform.machine()))


def is_on_mains() -> bool:
    """Whether it is plugged in, or has no battery."""
    import psutil  # `mlxspec list` imports this module, and should not wait for that.

    with suppress(OSError):  # A container may show no power supply at all.
        if battery := psutil.sensors_battery():
            return battery.power_plugged is not False
    return True


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mlxspec"


def data_folder(name: str) -> Path:
    """A wheel carries `models` and `benchmarks` inside the package; a checkout keeps them at the top."""
    package = Path(__file__).parent
    return package / f"_{name}" if (package / f"_{name}").is_dir() else package.parent / name


def describe() -> dict[str, Any]:
    """What a reader of a report needs to know about where it was made."""
    from importlib.metadata import version

    system = f"macOS {platform.mac_ver()[0]}" if platform.mac_ver()[0] else platform.system()
    versions = {"python": platform.python_version(), **{name: version(name) for name in ("mlxspec", "mlx", "mlx-lm")}}
    device = "cpu" if mx.default_device() == mx.cpu else "gpu"
    size = round(memory() / 2**30)
    return {"chip": chip(), "cores": cores(), "memory_gb": size, "system": system, "device": device} | versions


def in_words(machine: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {machine[name]}" for name in ("mlxspec", "mlx", "mlx-lm", "python"))
    return "{chip}, {cores} cores, {memory_gb} GiB, {system}, on the {device}. ".format(**machine) + versions


class _WiredMemory:
    """Keeps memory resident on Metal while any reply runs. The limit belongs to the whole process."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.users = 0
        self.before = 0

    @contextmanager
    def __call__(self) -> Iterator[None]:
        limit = gpu_memory()
        if limit is None:
            yield
            return
        with self.lock:
            if self.users == 0:
                self.before = mx.set_wired_limit(limit)
            self.users += 1
        try:
            yield
        finally:
            with self.lock:
                self.users -= 1
                if self.users == 0:
                    self._unwire()

    def _unwire(self) -> None:
        try:
            mx.synchronize()  # The limit must not change under running work. This raises if that work failed.
        finally:
            mx.set_wired_limit(self.before)


wired_memory = _WiredMemory()
