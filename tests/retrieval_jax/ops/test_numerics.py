import functools
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from retrieval_jax.models.layers import compute_gelu
from retrieval_jax.ops import compiler
from retrieval_jax.ops.compiler import get_compiler_options
from retrieval_jax.ops.numerics import Numerics

CPU = Numerics.from_precision("float32", "cpu")
REFERENCE = Numerics.from_precision("float32", "tpu")
BFLOAT16 = Numerics.from_precision("bfloat16", jax.default_backend())


@pytest.fixture
def sample_normal(request):
    """Returns a sampler of float32 arrays, whose values do not depend on the order of the tests."""
    rng = np.random.default_rng(zlib.crc32(request.node.name.encode()))
    return lambda *shape: rng.standard_normal(shape, np.float32)


def jit_for_backend(function):
    return jax.jit(function, compiler_options=get_compiler_options(jax.default_backend()))


def compute_output_pairs(function, reference_function, *arrays):
    """Returns (actual, expected) for the output and for the gradient of each of `arrays`."""

    def compute_output_and_gradients(operation, arrays):
        output, pullback = jax.vjp(lambda *inputs: operation(*inputs).astype("float32"), *arrays)
        cotangent = np.sin(np.arange(output.size, dtype=np.float32)).reshape(output.shape)
        return output, *pullback(cotangent)

    def compute_pairs(arrays):
        actual = compute_output_and_gradients(function, arrays)
        expected = compute_output_and_gradients(reference_function, arrays)
        return list(zip(actual, expected, strict=True))

    return jax.device_get(jit_for_backend(compute_pairs)(arrays))


def assert_matches_in_float32(function, reference_function, *arrays):
    for actual, expected in compute_output_pairs(function, reference_function, *arrays):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def assert_matches_in_bfloat16(function, reference_function, *arrays):
    for actual, expected in compute_output_pairs(function, reference_function, *arrays):
        assert np.linalg.norm(actual - expected) < 0.01 * np.linalg.norm(expected)


@pytest.mark.parametrize("channels", [(1, 3), (3, 2)], ids=["depthwise", "dense"])
@pytest.mark.parametrize("tf_padding", [False, True])
@pytest.mark.parametrize(
    ("kernel_size", "stride", "image_shape"),
    [(3, 1, (4, 5)), (3, 2, (6, 7)), (5, 2, (1, 4)), (1, 2, (3, 4))],
)
def test_cpu_convolution_matches_the_reference(
    kernel_size, stride, image_shape, tf_padding, channels, sample_normal
):
    assert_matches_in_float32(
        lambda x, kernel: CPU.compute_convolution(x, kernel, stride, tf_padding),
        lambda x, kernel: REFERENCE.compute_convolution(x, kernel, stride, tf_padding),
        sample_normal(2, *image_shape, 3),
        sample_normal(kernel_size, kernel_size, *channels),
    )


@pytest.mark.parametrize("tf_padding", [False, True])
@pytest.mark.parametrize("kernel_size", [2, 3, 4])
def test_unstrided_cpu_convolution_matches_the_reference_for_even_and_odd_kernels(
    kernel_size, tf_padding, sample_normal
):
    assert_matches_in_float32(
        lambda x, kernel: CPU.compute_convolution(x, kernel, 1, tf_padding),
        lambda x, kernel: REFERENCE.compute_convolution(x, kernel, 1, tf_padding),
        sample_normal(4, 8, 9, 2),
        sample_normal(kernel_size, kernel_size, 2, 2),
    )


def test_cpu_matmul_matches_the_reference(sample_normal):
    x = sample_normal(3, 7, 2)
    assert_matches_in_float32(CPU.compute_matmul, REFERENCE.compute_matmul, x, sample_normal(2, 3))


def test_cpu_silu_matches_the_reference():
    x = np.linspace(-30, 30, 999, dtype=np.float32)
    assert_matches_in_float32(CPU.compute_silu, REFERENCE.compute_silu, x)


@pytest.mark.parametrize(
    ("channels", "kernel_shape", "stride", "image_size"),
    [
        (3, (7, 7, 3, 8), 2, 18),
        (16, (3, 3, 16, 8), 1, 9),
        (16, (3, 3, 16, 8), 2, 9),
        (256, (3, 3, 256, 8), 2, 6),
        (16, (1, 1, 16, 8), 2, 7),
        (24, (5, 5, 1, 24), 1, 3),
        (24, (3, 3, 1, 24), 2, 8),
    ],
)
def test_bfloat16_convolution_is_close_to_the_reference(
    channels, kernel_shape, stride, image_size, sample_normal
):
    assert_matches_in_bfloat16(
        lambda x, kernel: BFLOAT16.compute_convolution(x, kernel, stride, tf_padding=True),
        lambda x, kernel: REFERENCE.compute_convolution(x, kernel, stride, tf_padding=True),
        sample_normal(4, image_size, image_size, channels),
        sample_normal(*kernel_shape),
    )


@pytest.mark.parametrize("image_shape", [(6, 7), (1, 2)])
def test_cpu_max_pool_matches_the_reference_with_ties(image_shape, sample_normal):
    x = sample_normal(2, *image_shape, 3).round()
    assert_matches_in_float32(CPU.compute_max_pool, REFERENCE.compute_max_pool, x)


def test_gelu_matches_the_exact_gelu_of_jax():
    exact_gelu = functools.partial(jax.nn.gelu, approximate=False)
    assert_matches_in_float32(compute_gelu, exact_gelu, np.linspace(-9, 9, 999, dtype=np.float32))


def test_attention_matches_that_of_jax(sample_normal):
    def compute_expected(q, k, v):
        with jax.default_matmul_precision("highest"):
            return jax.nn.dot_product_attention(q, k, v)

    def compute_in_bfloat16(q, k, v):
        q, k, v = map(BFLOAT16.to_activation_dtype, (q, k, v))
        return BFLOAT16.compute_attention(q, k, v)

    q, k, v = sample_normal(3, 2, 17, 3, 16)
    assert_matches_in_float32(CPU.compute_attention, compute_expected, q, k, v)
    assert_matches_in_bfloat16(compute_in_bfloat16, compute_expected, q, k, v)


@pytest.mark.parametrize("position_count", [3, 10])
def test_batch_norm_matches_automatic_differentiation(position_count, sample_normal):
    def compute_expected(x, scale, bias):
        mean = x.mean((0, 2), keepdims=True)
        variance = x.var((0, 2), keepdims=True)
        return (x - mean) / jnp.sqrt(variance + 1e-5) * scale + bias

    def make_batch_norm(numerics):
        def apply_batch_norm(x, scale, bias):
            x = numerics.to_activation_dtype(x)
            return numerics.compute_batch_norm(x, scale, bias, epsilon=1e-5)[0]

        return apply_batch_norm

    x = 1 + sample_normal(6, 2, position_count, 16)
    scale, bias = sample_normal(2, 16)
    assert_matches_in_float32(make_batch_norm(CPU), compute_expected, x, scale, bias)
    assert_matches_in_float32(make_batch_norm(REFERENCE), compute_expected, x, scale, bias)
    assert_matches_in_bfloat16(make_batch_norm(BFLOAT16), compute_expected, x, scale, bias)


def test_a_sum_after_a_bfloat16_matmul_or_its_gradient_keeps_float32_precision(sample_normal):
    def compute_sums(x, kernel, offset):
        y, pullback = jax.vjp(functools.partial(BFLOAT16.compute_matmul, x), kernel)
        return y + offset, pullback(y)[0] + offset

    x = 0.01 * sample_normal(128, 128)
    kernel = sample_normal(128, 128)
    offset = 1000 + sample_normal(128, 128)
    output_sum, gradient_sum = jax.device_get(jit_for_backend(compute_sums)(x, kernel, offset))
    np.testing.assert_allclose(output_sum - offset, x @ kernel, atol=0.01)
    np.testing.assert_allclose(gradient_sum - offset, x.T @ x @ kernel, atol=0.01)


def test_onednn_is_disabled_if_xla_rejects_an_option(monkeypatch):
    # Without this patch, the result would be False on any CPU that lacks the instructions.
    monkeypatch.setattr(compiler, "has_cpu_flag", lambda _: True)
    monkeypatch.setitem(compiler._ONEDNN_OPTIONS, "xla_cpu_no_such_option", True)
    assert not compiler.has_onednn.__wrapped__()
