"""Right answers past a device's limits on bindings, workgroups, buffers and loops."""

import numpy as np
import pytest
from cpu_oracle import run
from samples import data

import hilt


def counting(*shape):
    return (np.arange(np.prod(shape), dtype=np.int32) % 1021).astype(np.float32).reshape(shape)


def test_an_add_over_200_megabytes(device):
    x = counting(53_000_003)
    assert np.array_equal(run(device, lambda x: x + x[::-1], x)[0], x + x[::-1])


def test_a_sum_of_20_million_values(device):
    x = np.random.default_rng(0).random(20_000_000, np.float32)
    total, count = run(device, lambda x: [hilt.reduce_sum(x), hilt.reduce_sum(hilt.cast(x >= 0, "int32"))], x)
    assert count == 20_000_000
    assert total == pytest.approx(x.sum(dtype=float), rel=1e-6)


def test_80_000_small_products(device):
    a, b = data((80_000, 3, 4)), data((80_000, 4, 2), seed=1)
    np.testing.assert_array_equal(run(device, hilt.matmul, a, b)[0], a @ b)


@pytest.mark.parametrize("sizes", [(2, 3_000_001, 3), (17, 100_003, 18)], ids=str)
def test_a_very_long_inner_dimension(device, sizes):
    m, k, n = sizes
    a, b = data((m, k)), data((k, n), seed=1)
    np.testing.assert_array_equal(run(device, hilt.matmul, a, b)[0], a.astype(float) @ b)


def test_a_table_larger_than_a_binding(device):
    table, ids, x = counting(50_257, 768), np.array([0, 50_256, 30_000, 7]), np.sign(data((1, 768)))

    def ops(table, ids, x):
        return hilt.gather(table, ids), hilt.matmul(x, table, transpose_b=True), hilt.reduce_max(table, 0)

    for actual, expected in zip(
        run(device, ops, table, ids, x), [table[ids], x @ table.T, table.max(0)], strict=True
    ):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("dtype", ["int64", "float64"])
def test_64_bit_steps_that_are_fused_into_a_product(device, dtype):
    x = counting(1, 4, 4, 1)

    def ops(x):
        products = (
            hilt.matmul(x, x, transpose_a=True),
            hilt.nn.conv2d(x, np.ones((1, 1, 1, 1), "f"), 1, "VALID"),
        )
        return [hilt.cast(hilt.cast(product, dtype) * 3, "float32") for product in products]

    product, convolved = run(device, ops, x)
    np.testing.assert_array_equal(product, 3 * x.swapaxes(2, 3) @ x)
    np.testing.assert_array_equal(convolved, 3 * x)


def test_a_sum_of_many_sines(device):
    x = counting(100) / 100
    [total] = run(device, lambda x: hilt.add_n([hilt.sin(x * k) for k in range(24)]), x)
    np.testing.assert_allclose(total, sum(np.sin(x * k) for k in range(24)), atol=2e-5)


def test_more_operands_than_bindings(device):
    parts = [data((100, 3), seed=seed) for seed in range(30)]
    joined, total = run(device, lambda *all: [hilt.concat(all, 1), hilt.add_n(all)], *parts)
    np.testing.assert_array_equal(joined, np.concatenate(parts, 1))
    np.testing.assert_array_equal(total, sum(parts))


def test_empty_tensors(device):
    def ops(x):
        return (
            x + 1,
            hilt.reduce_sum(x, 0),
            hilt.matmul(x, x, transpose_a=True),
            hilt.concat([x, hilt.ones([1, 3])], 0),
        )

    results = run(device, ops, np.zeros((0, 3), np.float32))
    for actual, expected in zip(
        results, [np.zeros((0, 3)), np.zeros(3), np.zeros((3, 3)), np.ones((1, 3))], strict=True
    ):
        np.testing.assert_array_equal(actual, expected.astype(np.float32), strict=True)


def test_int64_is_never_narrowed(device):
    x = (1 << 61) + np.arange(100, dtype=np.int64)
    plus, most, back = run(device, lambda x: [x + 1, hilt.reduce_max(x), hilt.gather(x, [99, 1])], x)
    assert (plus.tolist(), most, back.tolist()) == ((x + 1).tolist(), x[99], [x[99], x[1]])


def test_a_formula_with_the_longest_loops(device):
    def ops(x, y):
        for _ in range(30):
            x = (x % y + 1) * 1e300
        return x

    x, y = np.full(5000, 1e308), np.full(5000, 3e-300)
    np.testing.assert_array_equal(run(device, lambda x, y: ops(x, y) % y, x, y)[0], ops(x, y) % y)
