"""Checks for optimizers and in-place operators: ours, or your own.

Each raises `AssertionError`, so they work under any test runner. The strategies need Hypothesis,
which the `testing` extra installs.
"""

from leanstep.testing._compare import assert_close, check_backends_agree, check_operator
from leanstep.testing._conformance import CHECKS, check_optimizer
from leanstep.testing._strategies import indices, tensors

__all__ = [
    "CHECKS",
    "assert_close",
    "check_backends_agree",
    "check_operator",
    "check_optimizer",
    "indices",
    "tensors",
]
