"""Compiles the stand-in's primitive and each kernel with g++, and keeps the results for later runs."""

import ctypes
import hashlib
import importlib.util
import subprocess
import sysconfig
import tempfile
from functools import cache
from pathlib import Path

import mlx.core as mx

HERE = Path(__file__).parent
BUILT = HERE / "__pycache__" / "built"
# Fortification would refuse a longjmp from one stack to another.
FLAGS = ["-std=c++20", "-O1", "-shared", "-fPIC", "-w", "-U_FORTIFY_SOURCE", f"-I{HERE}"]


def compile_library(source, headers, arguments):
    setting = [source, arguments, FLAGS, mx.__version__, [(HERE / header).read_text() for header in headers]]
    library = BUILT / f"{hashlib.sha256(repr(setting).encode()).hexdigest()[:20]}.so"
    if library.exists():
        return library
    BUILT.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=BUILT) as scratch:
        output = Path(scratch, library.name)
        command = ["g++", *FLAGS, "-x", "c++", "-", "-x", "none", *arguments, "-o", output]
        result = subprocess.run(command, input=source, text=True, capture_output=True)
        if result.returncode:
            raise RuntimeError(f"The Metal stand-in cannot compile this source:\n{result.stderr}")
        output.replace(library)
    return library


@cache
def primitive():
    """The extension module in primitive.cpp."""
    import nanobind  # It is installed only on Linux.

    mlx = Path(mx.__file__).parent
    bindings = Path(nanobind.__file__).parent
    includes = [
        sysconfig.get_path("include"),
        mlx / "include",
        bindings / "include",
        bindings / "ext/robin_map/include",
    ]
    arguments = [f"-I{folder}" for folder in includes]
    arguments += ["-DNB_DOMAIN=mlx", "-DNDEBUG", "-fvisibility=hidden", "-fno-strict-aliasing"]
    arguments += [str(bindings / "src/nb_combined.cpp"), f"-L{mlx / 'lib'}", "-lmlx"]
    library = compile_library((HERE / "primitive.cpp").read_text(), ["scheduler.h", "thread.h"], arguments)
    spec = importlib.util.spec_from_file_location("metal_primitive", library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def entry_address(source):
    """The address of the function `run_thread` that this source defines."""
    # In Metal a literal such as 0.5 is a float.
    arguments = ["-fsingle-precision-constant", "-ffp-contract=off", "-nodefaultlibs", "-lm", "-lc", "-lgcc"]
    library = ctypes.CDLL(compile_library(source, ["language.h", "thread.h"], arguments))
    return ctypes.cast(library.run_thread, ctypes.c_void_p).value
