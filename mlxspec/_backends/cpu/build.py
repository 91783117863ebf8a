"""Compiles the kernels on first use, for this very CPU, and caches the result."""

import hashlib
import importlib.util
import platform
import shutil
import subprocess
import sysconfig
import tempfile
from functools import cache
from importlib.metadata import version
from pathlib import Path
from types import ModuleType

import mlx.core as mx

from ..._errors import log
from ..._machine import cache_folder

SOURCES = Path(__file__).parent / "csrc"
NAME = "mlxspec_kernels"
DIGEST_BYTES = hashlib.sha256().digest_size
NATIVE = "-mcpu=native" if platform.machine() == "aarch64" else "-march=native"
# Contraction would let the compiler round a row differently in different tile shapes.
FLAGS = ("-std=c++20", "-O2", "-ftree-vectorize", "-ffp-contract=off", "-fno-strict-aliasing", "-pthread")


class BuildError(Exception):
    """The kernels cannot be had here. The message says why, and what would help."""


@cache
def load() -> ModuleType:
    library = cache_folder() / f"kernels-{_fingerprint()}.so"
    try:
        if not _is_whole(library):
            _compile(library)
        return _import(library)
    except (OSError, ImportError) as error:
        raise BuildError(f"{error}; point XDG_CACHE_HOME at a folder that can hold programs") from error


def _is_whole(library: Path) -> bool:
    """The file ends with its own digest, because loading a damaged one can kill the process with a bus error."""
    data = library.read_bytes() if library.exists() else b""
    return hashlib.sha256(data[:-DIGEST_BYTES]).digest() == data[-DIGEST_BYTES:]


def _import(library: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(NAME, library)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _fingerprint() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    features = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    setting = (version("mlx"), sysconfig.get_config_var("SOABI"), features, FLAGS)
    digest = hashlib.sha256(repr(setting).encode())
    for source in [*sorted(SOURCES.iterdir()), _nanobind() / "include/nanobind/nanobind.h"]:
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _nanobind() -> Path:
    spec = importlib.util.find_spec("nanobind")
    if spec is None or spec.origin is None:
        raise BuildError("nanobind is missing; reinstall mlxspec with its dependencies")
    return Path(spec.origin).parent


def _compile(library: Path) -> None:
    compiler = shutil.which("g++")
    python = Path(sysconfig.get_paths()["include"])
    if compiler is None:
        raise BuildError("there is no C++ compiler; install g++ 11 or newer")
    if not (python / "Python.h").exists():
        raise BuildError("Python's headers are missing; install them (python3-dev on Debian)")
    log.info("Compiling the CPU kernels. This happens once and takes about half a minute.")
    mlx = Path(mx.__file__).parent
    nanobind = _nanobind()
    includes = (python, mlx / "include", nanobind / "include", nanobind / "ext/robin_map/include")
    command = [compiler, *FLAGS, NATIVE, "-fPIC", "-fvisibility=hidden", "-DNDEBUG", "-DNB_DOMAIN=mlx"]
    command += [f"-I{folder}" for folder in includes]
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        sources = {
            f"{scratch}/kernels.o": SOURCES / "module.cpp",
            f"{scratch}/nanobind.o": nanobind / "src/nb_combined.cpp",
        }
        _run([[*command, "-c", str(source), "-o", output] for output, source in sources.items()])
        # No run path is recorded: mlx.core has loaded libmlx by then, whichever environment it is in.
        linked = Path(scratch, "out.so")
        _run([[*command, "-shared", *sources, f"-L{mlx / 'lib'}", "-lmlx", "-o", str(linked)]])
        data = linked.read_bytes()
        linked.write_bytes(data + hashlib.sha256(data).digest())
        linked.replace(library)


def _run(commands: list[list[str]]) -> None:
    jobs = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for command in commands]
    outputs = [job.communicate()[1] for job in jobs]
    for job, output in zip(jobs, outputs, strict=True):
        if job.returncode:
            reason = next((line for line in output.splitlines() if "error" in line), output.strip())
            raise BuildError(f"g++ 11 or newer is needed, and this one failed with: {reason[-200:]}")
