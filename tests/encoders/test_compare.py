"""The relative error that every comparison of latents or actions uses."""

import json
import math

import numpy as np
import pytest

from latentcache.encoders.compare import RowError, relative_error


def test_the_error_is_that_of_the_worst_row_over_the_usual_norm():
    expected = np.array([[3.0, 4.0], [0.0, 5.0]])

    error = RowError(expected).add(np.array([[3.0, 4.5]])).add(np.array([[1.0, 5.0]]))

    assert error.errors() == {"absolute_error": 1.0, "relative_error": pytest.approx(1 / 5)}


@pytest.mark.parametrize("shape", [(2, 4), (2, 1), (2,), (2, 3, 1), (3, 3)])
def test_rows_of_another_shape_fail_any_tolerance(shape):
    expected, found = np.ones((2, 3)), np.ones(shape)

    error = RowError(expected).add(found)

    assert error.relative == error.absolute == relative_error(found, expected) == math.inf
    assert min(json.loads(json.dumps(error.errors(), allow_nan=False)).values()) > 1e6


def test_equal_rows_do_not_make_up_for_earlier_rows_of_another_shape():
    error = RowError(np.ones((2, 3))).add(np.ones((1, 4))).add(np.ones((1, 3)))

    assert error.relative == math.inf


@pytest.mark.parametrize("shape", [(2,), (64,), (16, 8), (8, 4, 4)])
@pytest.mark.parametrize("usual", [0.3, 5])
def test_one_huge_channel_hides_no_error_in_the_others(shape, usual):
    expected = usual * np.random.default_rng(0).uniform(0.5, 1.5, (3, *shape))
    found = 1.5 * expected
    found[..., 0] = expected[..., 0] = 30_000

    assert RowError(expected).add(found).relative > 2e-3
    assert relative_error(found, expected) > 2e-3


def test_rounding_beside_a_few_large_values_is_no_error():
    expected, found = np.random.default_rng(0).normal(0, 3e-8, (2, 4, 100))
    found[:, :10] = expected[:, :10] = 1

    assert RowError(expected).add(found).relative < 1e-4
