"""Tables, the tensors that stand for them, and the planning of a step."""

from leanstep._tables import lookup  # noqa: F401  (It registers the kernels for torch's lookups.)
