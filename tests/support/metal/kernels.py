"""`mx.fast.metal_kernel` for a machine without Metal."""

import math
import re
from dataclasses import dataclass

import mlx.core as mx

from . import build

mlx_metal_kernel = mx.fast.metal_kernel

SIGNATURE = re.compile(r"\[\[kernel\]\] void (?P<name>\w+)\((?P<parameters>.*?\]\])\) \{", re.DOTALL)
PARAMETER = re.compile(r"(?P<type>\w[^,\n]*?)(?P<reference>&?) (?P<name>\w+) \[\[(?P<attribute>\w+)")
INSTANTIATION = re.compile(r"template \[\[host_name.* decltype\((?P<function>.*)\) .*")
ENTRY = """#include "language.h"
{kernel}
extern "C" void run_thread(const stand_in::Scheduler& scheduler, void* const* buffers) {{
  stand_in::scheduler = &scheduler;
  {function}({arguments});
}}
"""
# MLX puts an input with fewer elements than this in the constant address space, which changes the source.
LEAST_DEVICE_INPUT = 8


@dataclass(frozen=True)
class Program:
    entry: int
    buffer_names: list[str]


def metal_source(kernel, inputs, call):
    """The text that MLX would give to Metal's compiler. MLX writes it without a GPU when it exports a function."""
    records = []
    placeholders = [mx.zeros(array.shape, array.dtype) for array in inputs]
    mx.export_function(records.append, lambda *arrays: kernel(inputs=list(arrays), **call), *placeholders)
    [record] = [record for record in records if record.get("name") == "CustomKernel"]
    return record["arguments"][1]


def compile_program(source):
    """Compile Metal source as C++, with a function that calls the kernel for the current thread."""
    signature = SIGNATURE.search(source)
    arguments = []
    buffer_names = []
    for parameter in PARAMETER.finditer(signature["parameters"]):
        if parameter["attribute"] != "buffer":
            arguments.append(f"scheduler.current().{parameter['attribute']}")
            continue
        buffer = f"buffers[{len(buffer_names)}]"
        if parameter["reference"]:
            arguments.append(f"*static_cast<{parameter['type']}*>({buffer})")
        else:
            arguments.append(f"static_cast<{parameter['type']}>({buffer})")
        buffer_names.append(parameter["name"])
    instantiation = INSTANTIATION.search(source)
    function = instantiation["function"] if instantiation else signature["name"]
    kernel = INSTANTIATION.sub("", source)
    # `threadgroup` stands for `static`, which suits the declaration of shared memory but not a pointer to it.
    kernel = re.sub(r"\bthreadgroup (?=[\w ]+[*&])", "", kernel)
    text = ENTRY.format(kernel=kernel, function=function, arguments=", ".join(arguments))
    return Program(build.entry_address(text), buffer_names)


def input_buffer(name, inputs):
    """An input as a row-contiguous array, or the shape, strides or rank that MLX passes beside it."""
    if name in inputs:
        return mx.contiguous(inputs[name])
    owner, _, detail = name.rpartition("_")
    shape = inputs[owner].shape
    if detail == "shape":
        return mx.array(shape, mx.int32)
    if detail == "strides":
        return mx.array([math.prod(shape[axis + 1 :]) for axis in range(len(shape))], mx.int64)
    return mx.array(len(shape), mx.int32)


def initial_output(shape, dtype, init_value):
    """Metal leaves an output uninitialised. Here it starts as a value that no test can take for a result."""
    if init_value is None:
        init_value = math.nan if mx.issubdtype(dtype, mx.floating) else 111
    return mx.contiguous(mx.full(shape, init_value, dtype))


class Kernel:
    def __init__(self, name, input_names, output_names, source, *more, **settings):
        self.name = name
        self.input_names = input_names
        self.kernel = mlx_metal_kernel(name, input_names, output_names, source, *more, **settings)
        self.programs = {}

    def __call__(self, *, inputs, stream=None, **call):
        primitive = build.primitive()
        if not 0 < math.prod(call["threadgroup"]) <= primitive.MAX_THREADS:
            raise ValueError(f"A threadgroup holds 1 to {primitive.MAX_THREADS} threads, not {call['threadgroup']}.")
        arrays = [value if isinstance(value, mx.array) else mx.array(value) for value in inputs]
        program = self.program(arrays, call)
        outputs = [
            initial_output(shape, dtype, call.get("init_value"))
            for shape, dtype in zip(call["output_shapes"], call["output_dtypes"], strict=True)
        ]
        named = dict(zip(self.input_names, arrays, strict=True))
        buffers = [input_buffer(name, named) for name in program.buffer_names[: -len(outputs)]]
        return primitive.launch(self.name, program.entry, call["grid"], call["threadgroup"], buffers, outputs)

    def program(self, arrays, call):
        kinds = [(array.dtype, array.ndim == 0, array.size < LEAST_DEVICE_INPUT) for array in arrays]
        key = repr((kinds, call["output_dtypes"], call.get("template")))
        if key not in self.programs:
            self.programs[key] = compile_program(metal_source(self.kernel, arrays, call))
        return self.programs[key]
