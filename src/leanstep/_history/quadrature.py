"""Gauss quadrature for a positive measure that is known by its moments."""

import math
from typing import Any

import numpy as np

from leanstep._history.layout import NODES, WORK
from leanstep._jit import helper, view


@helper
def row_of(work: int, number: int) -> Any:
    """Return one row of the scratch space at an address."""
    return view(work + 8 * number * WORK[1], WORK[1], np.float64)


@helper
def solve(moments: Any, tolerance: float, work: int) -> int:
    """Find the fewest nodes that integrate any logistic curve to a relative `tolerance`.

    Returns their number, or 0 if `NODES` are too few. The nodes are left in row 0 of `work`,
    and their shares of the measure's mass in row 1.
    """
    alpha, shares, beta = row_of(work, 0), row_of(work, 1), row_of(work, 2)
    # Chebyshev's algorithm gives the recurrence of the orthogonal polynomials. Round k fills a row
    # with the integrals of each u^j times the k-th of them, so row[k] is its squared norm.
    scale = 1 / moments[0]
    previous, row = row_of(work, 3), row_of(work, 4)
    for j in range(2 * NODES + 1):
        previous[j], row[j] = 0.0, moments[j] * scale
    alpha[0], beta[0] = row[1], 0.0
    for k in range(1, NODES + 1):
        older, previous, row = previous, row, row_of(work, k + 4)
        for j in range(k, 2 * NODES + 1 - k):
            row[j] = previous[j + 1] - alpha[k - 1] * previous[j] - beta[k - 1] * older[j]
        # With k nodes the error is that norm times f's Taylor coefficient of order 2k, and a
        # logistic curve's poles lie pi from the real axis.
        tolerance *= math.pi**2
        if 4 * row[k] <= tolerance:
            _diagonalise(alpha, beta, shares, k)
            return k
        alpha[k] = row[k + 1] / row[k] - previous[k] / previous[k - 1]
        beta[k] = row[k] / previous[k - 1]
    return 0


@helper
def _diagonalise(diagonal: Any, beta: Any, shares: Any, size: int) -> None:
    """Turn a Jacobi matrix into nodes and weights (Golub and Welsch), by shifted QR steps."""
    if size == 2:  # The usual case has a closed form.
        middle, half = (diagonal[0] + diagonal[1]) / 2, (diagonal[0] - diagonal[1]) / 2
        radius = math.copysign(math.sqrt(half * half + beta[1]), half)
        diagonal[0], diagonal[1] = middle + radius, middle - radius
        shares[1] = beta[1] / (2 * radius * (radius + half))
        shares[0] = 1 - shares[1]
        return
    off = beta  # off[i] couples i - 1 and i.
    for i in range(size):
        off[i] = math.sqrt(beta[i])
        shares[i] = 1.0 if i == 0 else 0.0
    for last in range(size - 1, 0, -1):
        for _ in range(40):
            if abs(off[last]) < 1e-16:  # The nodes are of order 1 at most.
                break
            half = (diagonal[last - 1] - diagonal[last]) / 2
            radius = math.copysign(math.sqrt(half * half + off[last] ** 2), half)
            x, z = diagonal[0] - diagonal[last] + off[last] ** 2 / (half + radius), off[1]
            for i in range(last):
                length = math.sqrt(x * x + z * z)
                c, s = (x / length, z / length) if length > 0 else (1.0, 0.0)
                if i > 0:
                    off[i] = length
                turn = s * (diagonal[i + 1] - diagonal[i]) + 2 * c * off[i + 1]
                diagonal[i] += s * turn
                diagonal[i + 1] -= s * turn
                x = off[i + 1] = c * turn - off[i + 1]
                if i + 1 < last:
                    z = s * off[i + 2]
                    off[i + 2] *= c
                first, second = shares[i], shares[i + 1]
                shares[i], shares[i + 1] = c * first + s * second, c * second - s * first
    for i in range(size):
        shares[i] *= shares[i]
