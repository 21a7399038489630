"""The history's few terms, against the sum that they stand for."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from leanstep._history import History
from leanstep._history.history import TERMS
from leanstep._rules.rule import Drift, Idle, Span

ROOTS = np.concatenate([[0], np.logspace(-14, 2, 40)])


@pytest.mark.parametrize(("double", "tolerance"), [(False, 3e-7), (True, 1e-12)])
@given(
    beta1=st.floats(0.05, 0.995),
    beta2=st.sampled_from([0.5, 0.95, 0.99, 0.999, 0.9999]),
    start=st.sampled_from([1, 30, 5000]),
    steps=st.integers(1, 700),
)
def test_the_drift_of_every_stamp_at_every_root(double, tolerance, beta1, beta2, start, steps):
    history = History(1024, double=double)
    momentum, root = np.ones((2, steps, 1))
    expected = np.zeros((steps, len(ROOTS)))
    for n, t in enumerate(range(start, start + steps), 1):
        correction = (1 - beta2**t) ** 0.5
        gain, eps = (1.5 + np.sin(t / 40)) * correction / (1 - beta1**t), 1e-8 * correction
        history.advance(Idle(Span(p=0.999, m=beta1, v=beta2), Drift(gain, beta2**0.5, eps)))
        momentum[:n] *= beta1
        root[:n] *= beta2**0.5
        expected[:n] = 0.999 * expected[:n] + gain * momentum[:n] / (root[:n] * ROOTS + eps)
    terms = history.coefficients(np.arange(steps))[:, TERMS:, None]
    actual = (terms[:, ::2] / (1 + terms[:, 1::2] * ROOTS)).sum(1)
    np.testing.assert_allclose(actual, expected, rtol=tolerance)


def test_default_betas_need_two_terms_whatever_the_gap():
    history = History(2048, double=False)
    for _ in range(1500):
        history.advance(Idle(Span(m=0.9, v=0.999), Drift(1e-3, 0.999**0.5, 1e-8)))
    assert history.coefficients(np.arange(1500))[:, TERMS - 1].max() == 2


def test_spans_are_exact_products_round_the_ring_and_across_zeros():
    history, rng, matrices = History(512, double=True), np.random.default_rng(0), []
    for step in range(1400):
        matrix = np.eye(2) + 0.05 * rng.standard_normal((2, 2))
        matrices.append(matrix * (step != 1100))
        history.advance(Idle(Span(*matrices[-1].flat, v=0.99, u=0.0)))
    product = np.eye(2)
    for age in range(1, 384):
        product = product @ matrices[-age]
        (found,) = history.coefficients(np.array([(history.now - age) % 512]))
        np.testing.assert_allclose(found[:TERMS], [*product.flat, 0.99**age, 0, 0], atol=1e-12)
