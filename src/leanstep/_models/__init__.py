"""What looks at all the tables of a model that the user may not have written."""

from leanstep._models.report import summary
from leanstep._models.selection import sparsify

__all__ = ["sparsify", "summary"]
