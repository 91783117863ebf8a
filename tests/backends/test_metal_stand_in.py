"""The stand-in runs mlx-lm's Metal kernels right, and shows the faults that a kernel can have.

The tests marked `needs_metal` also run on a Mac, where they hold Metal itself to the same results.
"""

import subprocess
import sys

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models import gated_delta, ssm
from support.metal import build, kernels
from support.oracles import PROMPT, assert_drafts_match, plain, reference, stock_model
from support.servers import serving

import mlxspec

needs_metal = pytest.mark.skipif(not mx.metal.is_available(), reason="needs a Mac or --metal-stand-in")
needs_stand_in = pytest.mark.skipif(mx.fast.metal_kernel is not kernels.Kernel, reason="needs --metal-stand-in")

SUM_OF_TWO_SIMD_GROUPS = """
    threadgroup float partial[2];
    const uint index = thread_position_in_grid.x;
    partial[simdgroup_index_in_threadgroup] = simd_sum(x[index]);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    y[index] = static_cast<T>(partial[0] + partial[1]);
"""


def total_of_64(source, dtype=mx.float32):
    kernel = mx.fast.metal_kernel("total", ["x"], ["y"], source)

    def launch(x):
        sizes = {"grid": (64, 1, 1), "threadgroup": (64, 1, 1), "output_shapes": [(64,)]}
        return kernel(inputs=[x], template=[("T", dtype)], output_dtypes=[dtype], **sizes)[0]

    return launch


def as_numpy(array):
    return np.array(array.astype(mx.float32), dtype=np.float64)


def delta_rule(q, k, v, decay, beta, state):
    """The gated delta rule for one head, as its paper writes it."""
    outputs = []
    for step in range(len(q)):
        state = state * decay[step]
        state = state + np.outer(beta[step] * (v[step] - state @ k[step]), k[step])
        outputs.append(state @ q[step])
    return np.array(outputs), state


@needs_metal
@pytest.mark.parametrize(
    ("key_size", "gate_shape", "dtype"),
    [(128, (), mx.bfloat16), (64, (), mx.float16), (32, (32,), mx.float32)],
    ids=["packed", "generic", "vector gate"],
)
def test_the_gated_delta_kernels_follow_the_rule(key_size, gate_shape, dtype):
    q, k = (mx.random.normal((2, 1, 5, 1, key_size)) * key_size**-0.5).astype(dtype)
    v = mx.random.normal((1, 5, 2, 16)).astype(dtype)
    decay = mx.random.uniform(0.5, 1, (1, 5, 2, *gate_shape))
    beta = mx.random.uniform(shape=(1, 5, 2)).astype(dtype)
    state = mx.random.normal((1, 2, 16, key_size))
    output, new_state = gated_delta.gated_delta_kernel(q, k, v, decay, beta, state)
    for head in range(2):
        inputs = q[0, :, 0], k[0, :, 0], v[0, :, head], decay[0, :, head], beta[0, :, head], state[0, head]
        expected_output, expected_state = delta_rule(*map(as_numpy, inputs))
        np.testing.assert_allclose(as_numpy(output[0, :, head]), expected_output, rtol=mx.finfo(dtype).eps, atol=1e-5)
        np.testing.assert_allclose(as_numpy(new_state[0, head]), expected_state, atol=1e-5)


@needs_metal
def test_the_state_space_kernel_agrees_with_plain_operations():
    x = mx.random.normal((1, 1, 4, 16))
    b, c = mx.random.normal((2, 1, 1, 2, 32))
    a_log, skip, step_bias = mx.random.normal((3, 4))
    inputs = x, a_log, b, c, skip, mx.random.normal((1, 1, 4)), step_bias, mx.random.normal((1, 4, 16, 32)), (0.0, 9.0)
    for found, expected in zip(ssm.ssm_update_kernel(*inputs), ssm.ssm_attn(*inputs), strict=True):
        np.testing.assert_allclose(as_numpy(found), as_numpy(expected), atol=1e-4)


@needs_metal
@pytest.mark.compiled
def test_a_kernel_is_traced_once_under_compile_and_runs_on_each_input():
    launch = total_of_64(SUM_OF_TWO_SIMD_GROUPS)
    traces = []

    @mx.compile
    def doubled_total(x):
        traces.append(x.shape)
        return launch(2 * x)

    totals = [doubled_total(mx.full((64,), value)) for value in (1.0, 3.0)]
    mx.async_eval(totals)
    assert [total.tolist() for total in totals] == [[128] * 64, [384] * 64]
    assert len(traces) == 1


@needs_stand_in
def test_a_missing_barrier_gives_a_wrong_result():
    source = SUM_OF_TWO_SIMD_GROUPS.replace("threadgroup_barrier(mem_flags::mem_threadgroup);", "")
    assert total_of_64(source)(mx.ones(64)).tolist() != [64] * 64


@needs_stand_in
def test_reading_past_an_input_or_leaving_an_output_unwritten_gives_nan():
    result = total_of_64("const uint index = thread_position_in_grid.x; if (index) y[index] = x[index + 1];")(
        mx.ones(64)
    )
    assert np.flatnonzero(np.isnan(result)).tolist() == [0, 63]


@needs_stand_in
def test_writing_past_an_output_is_reported_once_the_lazy_result_is_evaluated():
    result = total_of_64("y[thread_position_in_grid.x + 1] = x[0];")(mx.ones(64))
    mx.synchronize()
    assert build.primitive().take_overruns() == []
    mx.eval(result)
    assert build.primitive().take_overruns() == ["total"]


@needs_stand_in
@pytest.mark.parametrize("source", ["y[0] = x[0];", "double wide = x[0];"], ids=["implicit bfloat", "double"])
def test_what_metal_refuses_does_not_compile(source):
    with pytest.raises(RuntimeError, match="cannot compile"):
        total_of_64(source, mx.bfloat16)(mx.ones(64))


@needs_stand_in
def test_a_process_that_a_test_starts_is_a_mac_too():
    code = "import mlx.core as mx; print(mx.metal.is_available(), mx.fast.metal_kernel.__name__)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "True Kernel\n"


@needs_metal
def test_a_server_drafts_for_a_hybrid_through_the_metal_kernels(checkpoint, tmp_path):
    folder = checkpoint("qwen3_5_dk128")
    tokens, _ = plain(folder, count=8)
    with serving(folder, tmp_path, "--num-draft-tokens", 3) as server:
        body = {"prompt": PROMPT, "max_tokens": 8, "temperature": 0}
        [choice] = server.http.post("/v1/completions", json=body).json()["choices"]
    assert choice["text"] == stock_model(folder)[1].decode(tokens)
    assert "mtp" in server.log.read_text()


@pytest.fixture
def uncompiled(compiling):
    """A compiled function would keep the kernel that it was traced with, before or after a test replaces it."""
    mx.disable_compile()


@needs_metal
def test_a_fault_planted_in_a_metal_kernel_fails_the_hybrids_test(checkpoint, monkeypatch, uncompiled):
    def run_the_test():
        engine = mlxspec.load(checkpoint("qwen3_5_dk128"))
        assert_drafts_match(engine, reference("qwen3_5_dk128"))

    def without_decay(*, source, **settings):
        assert "state[e] * gt" in source
        return make_kernel(source=source.replace("state[e] * gt", "state[e]"), **settings)

    run_the_test()
    make_kernel = mx.fast.metal_kernel
    with monkeypatch.context() as patch:
        patch.setattr(mx.fast, "metal_kernel", without_decay)
        faulty = gated_delta._make_gated_delta_packed_kernel()
    monkeypatch.setattr(gated_delta, "_gated_delta_kernel_packed", faulty)
    with pytest.raises(AssertionError):
        run_the_test()
