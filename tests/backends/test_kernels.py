"""The CPU kernels against NumPy in float64, in each instruction set that this machine can run."""

import platform
import shutil
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.oracles import linux_only

from mlxspec._backends.cpu import CPUBackend, build
from mlxspec._backends.cpu.layers import pack

pytestmark = linux_only
seeds, dtypes = st.integers(0, 2**16), st.sampled_from([mx.float32, mx.float16, mx.bfloat16])


@pytest.fixture(scope="module")
def kernels():
    return CPUBackend()


def normal(seed, *shape):
    return mx.array(np.random.default_rng(seed).normal(size=shape).astype(np.float32))


def exact(x):
    return np.array(x.astype(mx.float32), np.float64)


def layer_and_weights(kind, seed, outputs, inputs, dtype, bits, group):
    layer = nn.Linear(inputs, outputs) if kind == "linear" else nn.Embedding(outputs, inputs)
    layer.weight = normal(seed, outputs, inputs).astype(dtype)
    if not bits:
        return layer, exact(layer.weight)
    layer = layer.to_quantized(group, bits)
    parts = (layer.weight, layer.scales.astype(mx.float32), layer.biases.astype(mx.float32))
    return layer, exact(mx.dequantize(*parts, group, bits))


@given(
    seeds,
    st.integers(1, 150),
    st.integers(1, 5),
    st.integers(1, 21),
    dtypes,
    st.sampled_from([0, 4, 8]),
    st.sampled_from([32, 64, 128]),
)
def test_matmul(kernels, seed, outputs, groups, rows, dtype, bits, group):
    inputs = groups * group if bits else 2 * groups + group
    layer, weights = layer_and_weights("linear", seed, outputs, inputs, dtype, bits, group)
    packed, x = pack(kernels.native, layer), normal(seed + 1, inputs, rows).T  # not contiguous
    y = packed(x)
    # An activation is off by at most half a step of 1/127 of its group's peak.
    bound = 1e-4 + (np.abs(exact(x)).max() / 254 * 3 * np.linalg.norm(weights, axis=1) if bits else 0)
    assert (np.abs(exact(y) - exact(x) @ weights.T - exact(layer.bias)) <= bound).all()
    np.testing.assert_array_equal(y, mx.stack([packed(row) for row in x]))


@pytest.mark.parametrize("bits", [4, 8])
def test_matmul_is_exact_on_activations_that_fit_a_byte(kernels, bits):
    layer, weights = layer_and_weights("embedding", 0, 1031, 2048, mx.bfloat16, bits, 64)
    x = np.random.default_rng(1).choice([-127.0, 127.0, 127.0, 5.0], size=(11, 2048))
    y = pack(kernels.native, layer).as_linear(mx.array(x))
    np.testing.assert_allclose(y, x @ weights.T, atol=0.05)


def test_matmul_passes_on_what_is_not_finite_and_keeps_zeros(kernels):
    packed = pack(kernels.native, layer_and_weights("embedding", 0, 5, 64, mx.float32, 4, 64)[0])
    x = mx.zeros((3, 64))
    x[1, 3], x[2, 9] = float("nan"), float("inf")
    y = np.array(packed.as_linear(x))
    assert (y[0] == 0).all() and not np.isfinite(y[1:]).any()
    with pytest.raises(ValueError, match="width"):
        packed.as_linear(mx.zeros((1, 32)))


@given(seeds, st.integers(1, 70), dtypes, st.sampled_from([0, 4, 8]), st.sampled_from([32, 64, 128]))
def test_embedding(kernels, seed, rows, dtype, bits, group):
    layer, weights = layer_and_weights("embedding", seed, rows, 256, dtype, bits, group)
    ids = np.random.default_rng(seed).integers(rows, size=(2, 3))
    np.testing.assert_allclose(pack(kernels.native, layer)(mx.array(ids)), weights[ids], atol=1e-6)


@given(
    seeds,
    st.integers(1, 3),
    st.integers(1, 9),
    st.integers(0, 40),
    st.sampled_from([8, 64, 80, 144]),
    st.sampled_from(["causal", "window", "bias", None]),
    st.booleans(),
    st.sampled_from([mx.float32, mx.float16]),
)
def test_attention(kernels, seed, repeats, rows, past, width, masking, with_sinks, cache):
    keys, heads = past + rows, 2 * repeats
    q = normal(seed, 2, rows, heads, width).transpose(0, 2, 1, 3)
    k = normal(seed + 1, 2, 2, keys + 3, width).astype(cache)[:, :, :keys]
    v = normal(seed + 2, 2, 2, keys, 48).astype(cache)
    age = np.arange(past, keys)[:, None] - np.arange(keys)
    seen = {"causal": age >= 0, "window": (age >= 0) & (age < 5)}.get(masking, np.ones_like(age, bool))
    bias = normal(seed + 3, heads, rows, keys) * (masking == "bias")
    sinks = normal(seed + 4, heads) if with_sinks else None
    mask = {"causal": "causal", "window": mx.array(seen), "bias": bias, None: None}[masking]
    attend = kernels.fast.scaled_dot_product_attention
    y = attend(q, k, v, scale=0.2, mask=mask, sinks=sinks)

    weights = seen * np.exp(0.2 * exact(q) @ exact(k).repeat(repeats, 1).swapaxes(2, 3) + exact(bias))
    total = weights.sum(-1, keepdims=True) + (np.exp(exact(sinks))[:, None, None] if with_sinks else 0)
    np.testing.assert_allclose(y, weights / total @ exact(v).repeat(repeats, 1), atol=2e-5)
    for row in range(rows if masking != "bias" else 0):  # alone, on just the keys that it sees
        span = slice(int(seen[row].argmax()), keys - int(seen[row][::-1].argmax()))
        alone = attend(q[:, :, row : row + 1], k[:, :, span], v[:, :, span], scale=0.2, sinks=sinks)
        np.testing.assert_array_equal(alone[:, :, 0], y[:, :, row])


@given(seeds, st.integers(1, 5), st.integers(1, 20), st.booleans(), st.integers(0, 500), st.booleans())
def test_rope(kernels, seed, rows, pairs, traditional, offset, per_row):
    x = normal(seed, 2, rows, 3, 40).transpose(0, 2, 1, 3)
    options = {"traditional": traditional, "base": 1e4, "scale": 0.5}
    options["offset"] = mx.array([offset, 3]) if per_row else offset
    np.testing.assert_allclose(
        kernels.fast.rope(x, 2 * pairs, **options), mx.fast.rope(x, 2 * pairs, **options), atol=3e-4
    )


@given(seeds, st.integers(1, 300), st.integers(1, 130))
def test_norm_and_swiglu(kernels, seed, rows, width):
    x, weight = 30 * normal(seed, rows, width), normal(seed + 1, width)
    normed = exact(x) / np.sqrt((exact(x) ** 2).mean(-1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(kernels.fast.rms_norm(x, weight, 1e-5), normed * exact(weight), atol=1e-5)
    np.testing.assert_allclose(kernels.fast.rms_norm(x, None, 1e-5), normed, atol=1e-5)
    gated = exact(x) / (1 + np.exp(-exact(x))) * exact(weight)
    np.testing.assert_allclose(kernels.native.swiglu(x, weight), gated, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("width", [1, 3, 16, 17, 100, 4099])
def test_argmax_takes_the_first_of_equals(kernels, width):
    random = np.random.default_rng(width)
    x = random.integers(-1 - width // 3, 0, (200, width)).astype(np.float32)  # so with ties
    x[random.random(x.shape) < np.linspace(0, 1, 200)[:, None]] = -np.inf  # up to a whole row
    assert kernels.native.argmax(mx.array(x)).tolist() == x.argmax(-1).tolist()
    assert kernels.native.argmax(mx.array(x).T).tolist() == x.argmax(0).tolist()
    assert kernels.native.argmax(mx.full((1, width), np.nan)).tolist() == [0]


@given(seeds, st.integers(1, 700), st.integers(1, 40))
def test_top_k_and_logsumexp(kernels, seed, width, count):
    random = np.random.default_rng(seed)
    x = random.integers(-30, 5, (3, width)).astype(np.float32)  # so with ties
    x[1, random.random(width) < 0.9] = -np.inf
    x[2, -1] = np.nan
    columns = np.array(kernels.top_k(mx.array(x), count))
    np.testing.assert_array_equal(columns[:2], np.argsort(-x[:2], kind="stable")[:, :count])
    assert 0 <= columns.min() <= columns.max() < width
    with np.errstate(invalid="ignore"):
        expected = np.logaddexp.reduce(x.astype(np.float64), axis=-1, keepdims=True)
    np.testing.assert_allclose(kernels.logsumexp(mx.array(x)), expected, atol=1e-5)


def test_gumbel_noise_has_its_distribution_and_no_pattern(kernels):
    keys = [(7, 1), (7, 2), (8, 1), (0, 0)]
    noise = np.array([kernels.native.gumbel((3, 33_333), key=mx.array(key, mx.uint32)) for key in keys], np.float64)
    uniform = np.exp(-np.exp(-noise)).reshape(len(keys), -1)
    size = uniform.shape[1]
    assert np.abs(np.sort(uniform) - np.arange(size) / size).max() < 2 / size**0.5  # Kolmogorov's, at 0.001
    shifted = np.concatenate([np.roll(uniform, lag, axis=1) for lag in (0, 1, 2, 8, 16)])
    assert np.abs(np.corrcoef(shifted) - np.eye(len(shifted))).max() < 4.5 / size**0.5


@pytest.mark.parametrize(
    ("compiler", "flags", "isa"),
    [
        ("g++", "-march=haswell", "AVX2"),
        pytest.param("g++", "-march=skylake-avx512", "AVX-512", marks=pytest.mark.slow),
        pytest.param("aarch64-linux-gnu-g++", "-march=armv8-a", "NEON", marks=pytest.mark.slow),
        ("aarch64-linux-gnu-g++", "-march=armv8.2-a+dotprod", "NEON"),
    ],
)
def test_other_instruction_sets(tmp_path, compiler, flags, isa):
    emulator = ["qemu-aarch64"] if isa == "NEON" else []
    if platform.machine() != "x86_64" or not all(map(shutil.which, [compiler, *emulator])):
        pytest.skip(f"needs an x86 machine with {' and '.join([compiler, *emulator])}")
    if isa == "AVX-512" and "avx512bw" not in Path("/proc/cpuinfo").read_text():
        pytest.skip("needs a CPU with AVX-512")
    source, program = Path(__file__).with_name("kernels_check.cpp"), tmp_path / "check"
    subprocess.run([compiler, *build.FLAGS, flags, "-static", f"-I{build.SOURCES}", source, "-o", program], check=True)
    assert subprocess.run([*emulator, program], capture_output=True, text=True).stdout == f"{isa}: 0 wrong\n"


def test_without_a_compiler_it_says_so_once_and_runs_on_stock_mlx(checkpoint, tmp_path):
    folder = checkpoint("llama")
    command = [sys.executable, "-m", "mlxspec", "generate", "--model", folder, "-md", folder, "-m", "4", "--json"]
    bare = {"PATH": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path), "TMPDIR": str(tmp_path)}
    done = subprocess.run(command, env=bare, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert '"backend": "stock"' in done.stdout
    assert done.stderr.count("no C++ compiler") == 1


@pytest.mark.parametrize("damage", ["none", "cut short", "zeroed", "emptied"])
def test_a_damaged_library_is_compiled_again_before_it_is_loaded(tmp_path, monkeypatch, damage):
    whole = Path(build.load().__file__)
    data = whole.read_bytes()
    half = len(data) // 2
    stored = {"none": data, "cut short": data[:half], "zeroed": bytes(half) + data[half:], "emptied": b""}
    (tmp_path / whole.name).write_bytes(stored[damage])
    compiled = []
    monkeypatch.setattr(build, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(build, "_compile", lambda library: compiled.append(shutil.copyfile(whole, library)))
    monkeypatch.setattr(build, "_import", Path.read_bytes)
    assert build.load.__wrapped__() == data
    assert len(compiled) == (damage != "none")
