"""Makes `mlx.core` answer as it does on a Mac, while its CPU back end does the work."""

import sys
from functools import cache

import mlx.core as mx

from . import kernels

DEVICE_INFO = {
    "device_name": "Apple M2 Max",
    "architecture": "applegpu_g14s",
    "memory_size": 96 * 2**30,
    "max_recommended_working_set_size": 72 * 2**30,
    "max_buffer_length": 54 * 2**30,
    "resource_limit": 499_000,
}
# Every wired limit that has been set, the current one last.
wired_limits = [0]


def set_wired_limit(limit):
    if limit > DEVICE_INFO["max_recommended_working_set_size"]:
        raise ValueError("A wired limit may not be larger than the recommended working set.")
    wired_limits.append(limit)
    return wired_limits[-2]


def on_the_cpu(function):
    """`function` takes a device, and is given the CPU whichever one its caller names."""
    return lambda device: function(mx.cpu)


def in_float32(gather_mm):
    """Metal multiplies experts in any float type, and the CPU back end only in float32."""

    def multiply(x, weights, *indices, **options):
        product = gather_mm(x.astype(mx.float32), weights.astype(mx.float32), *indices, **options)
        return product.astype(mx.result_type(x, weights))

    return multiply


@cache
def install():
    """This lasts for the life of the process."""
    if "mlx_lm" in sys.modules:
        raise RuntimeError("mlx-lm makes its kernels when it is imported, so install the stand-in before that.")
    mx.metal.is_available = lambda: True
    mx.default_device = lambda: mx.Device(mx.gpu)
    mx.device_info = lambda device=None: dict(DEVICE_INFO)
    mx.set_wired_limit = set_wired_limit
    mx.fast.metal_kernel = kernels.Kernel
    mx.gather_mm = in_float32(mx.gather_mm)
    mx.default_stream = on_the_cpu(mx.default_stream)
    mx.new_stream = on_the_cpu(mx.new_stream)
    mx.new_thread_local_stream = on_the_cpu(mx.new_thread_local_stream)
