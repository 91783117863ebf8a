"""`mx.fast.metal_kernel` for a machine without Metal: the same source, compiled as C++ and run lane by lane."""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import mlx.core as mx
import numpy as np

TYPES = {mx.float32: "float", mx.float16: "_Float16", mx.bfloat16: "bfloat", mx.uint32: "uint32_t"}
PROGRAM = """
#include <cstdint>
#include <cstring>
#include <vector>
struct bfloat {
  uint16_t bits;
  explicit bfloat(float x) { uint32_t u; memcpy(&u, &x, 4); bits = (u + 0x7fff + (u >> 16 & 1)) >> 16; }
  explicit operator float() const { uint32_t u = uint32_t(bits) << 16; float x; memcpy(&x, &u, 4); return x; }
};
// A checked array: Metal would read or write out of bounds in silence.
static bool strayed;
template <class V> struct Buffer {
  V* data; size_t size;
  V& operator[](size_t at) const { strayed |= at >= size; return data[at < size ? at : 0]; }
};
// A SIMD group runs twice: first its lanes' values are added up, and then each lane is given the sums.
static std::vector<float> totals; static size_t calls; static bool adding;
static float simd_sum(float value) {
  if (calls == totals.size()) totals.push_back(0);
  if (adding) totals[calls] += value;
  return totals[calls++];
}
extern "C" bool launch(void** data, size_t* sizes, int** shapes, unsigned groups) {
  %(declarations)s
  strayed = false;
  for (unsigned simd_group = 0; simd_group < groups; simd_group++) {
    totals.clear();
    for (unsigned turn = 0; turn < 64; turn++) {
      adding = turn < 32, calls = 0;
      const unsigned thread_index_in_simdgroup = turn %% 32;
      const struct { unsigned x, y, z; } thread_position_in_grid{turn %% 32, simd_group, 0};
      [&] {
%(source)s
      }();
    }
  }
  return strayed;
}
"""


@cache
def _compiled(program):
    with tempfile.TemporaryDirectory() as folder:
        command = ["c++", "-std=c++17", "-O1", "-shared", "-fPIC", "-x", "c++", "-", "-o", Path(folder, "kernel.so")]
        done = subprocess.run(command, input=program, text=True, capture_output=True)
        if done.returncode:
            raise RuntimeError(done.stderr)
        library = ctypes.CDLL(str(command[-1]))
    library.launch.restype = ctypes.c_bool
    return library


def metal_kernel(name, input_names, output_names, source):
    def run(inputs, template, grid, threadgroup, output_shapes, output_dtypes):
        assert grid[::2] == threadgroup[::2] == (32, 1) and grid[1] % threadgroup[1] == 0
        arrays = [*inputs, mx.full(output_shapes[0], mx.nan, output_dtypes[0])]
        lines = [f"using {k} = {TYPES[v]};" if k == "T" else f"constexpr int {k} = {v};" for k, v in template]
        for at, (key, x) in enumerate(zip(input_names + output_names, arrays, strict=True)):
            kind = "const " * (key in input_names) + TYPES[x.dtype]
            lines.append(f"Buffer<{kind}> {key}{{({kind}*)data[{at}], sizes[{at}]}}; int* {key}_shape = shapes[{at}];")
        memory = [np.array(mx.contiguous(x).view(mx.uint8)) for x in arrays]
        shapes = [np.array(x.shape, np.int32) for x in arrays]
        tables = [[x.ctypes.data for x in memory], [x.size for x in arrays], [x.ctypes.data for x in shapes]]
        library = _compiled(PROGRAM % {"declarations": "\n".join(lines), "source": source})
        assert not library.launch(*((ctypes.c_size_t * len(t))(*t) for t in tables), grid[1]), "out of bounds"
        return [mx.array(memory[-1]).view(output_dtypes[0])]

    return run
