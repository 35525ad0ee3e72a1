"""solve against elimination in Fractions."""

import contextlib
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fatsimd
from fatsimd import exact
from rationals import assert_on_every_set, assert_same, generators, rounded


def solution(a, b):
    rows = np.vectorize(Fraction)(np.column_stack([a, b]))
    for k in range(len(rows)):
        pivot = k + np.flatnonzero(rows[k:, k])[0]
        rows[[k, pivot]] = rows[[pivot, k]]
        row = rows[k] / rows[k, k]
        rows -= np.outer(rows[:, k], row)
        rows[k] = row
    return np.array([rounded(value) for value in rows[:, -1]])


def hilbert(n):
    return 1 / (1 + np.add.outer(np.arange(n), np.arange(n)))


@pytest.mark.parametrize("n", range(1, 12))
def test_hilbert_matrices(n):
    a = hilbert(n)
    for b in (np.ones(n), a.sum(axis=1), np.eye(n)[0]):
        assert_same(exact.solve(a, b), solution(a, b))


@settings(max_examples=20, deadline=None)
@given(generators, st.integers(1, 7), st.sampled_from([1, 300]))
def test_scaling_does_not_matter(random, n, spread):
    rows, columns = np.ldexp(1.0, random.integers(-spread, spread, (2, n)))
    a, b = rows[:, None] * random.standard_normal((n, n)) * columns, rows * random.standard_normal(n)
    np.testing.assert_array_max_ulp(exact.solve(a, b), solution(a, b), 1)


def test_near_the_limit_it_is_right_or_says_so():
    random, solved = np.random.default_rng(2), []
    for digits in np.linspace(14, 20, 40):
        left, _, right = np.linalg.svd(random.standard_normal((6, 6)))
        a, b = left * np.logspace(0, -digits, 6) @ right, random.standard_normal(6)
        with contextlib.suppress(exact.ConvergenceError):
            np.testing.assert_array_max_ulp(exact.solve(a, b), solution(a, b), 1)
            solved.append(digits)
    assert 8 <= len(solved) < 40


def test_whole_numbers_and_zeros_come_out_whole():
    random = np.random.default_rng(0)
    a, x = random.integers(-9, 9, (101, 101)), random.integers(-2, 3, (101, 2))
    assert_on_every_set(lambda: exact.solve(a, a @ x, threads=3), x * 1.0)
    assert_same(exact.solve(a, np.zeros(101)) + 0.0, np.zeros(101))
    assert exact.solve(np.diag([3.0, 3.0]), [1, 1e-200]).tolist() == [1 / 3, 1e-200 / 3]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64, np.complex128])
def test_batches_and_types_are_numpys(dtype):
    random, unit = np.random.default_rng(1), dtype(1 + 2j if np.dtype(dtype).kind == "c" else 1)
    a, x = (
        random.integers(1, 99, (2, 1, 4, 4)).astype(dtype) * unit,
        random.integers(1, 9, (4, 3)).astype(dtype) * unit,
    )
    assert_same(exact.solve(a, a @ x), np.broadcast_to(x, (2, 1, 4, 3)))
    assert exact.solve(a, x[:, 0]).shape == (2, 1, 4)
    assert exact.solve(a[:0], x).shape == (0, 1, 4, 3)
    assert exact.solve(a[..., :0, :0], x[:0]).shape == (2, 1, 0, 3)


@pytest.mark.parametrize(
    ("a", "words"),
    [
        (hilbert(16), "does not converge"),
        (np.ones((3, 3)), "singular"),
        (np.zeros((2, 2)), "singular"),
        # Rounding hides that its last row is the sum of the others, and the system has solutions.
        (np.array([[3.0, 7, 11], [13, 5, 1], [16, 12, 12]]), "singular"),
    ],
)
def test_it_says_when_it_fails(a, words):
    with pytest.raises(exact.ConvergenceError, match=words) as raised:
        exact.solve(a, a.sum(axis=1))
    assert isinstance(raised.value, fatsimd.Error) and isinstance(raised.value, np.linalg.LinAlgError)


@pytest.mark.parametrize(
    ("a", "b", "words"),
    [
        (np.ones((2, 3)), np.ones(2), "must be"),
        (np.eye(2), 1, "must be"),
        (np.ones((2, 1, 1)), np.ones((3, 1, 1)), "broadcast"),
        (np.eye(1), [np.nan], "b holds Inf or NaN"),
    ],
)
def test_refusals(a, b, words):
    with pytest.raises(fatsimd.Error, match=words):
        exact.solve(a, b)
