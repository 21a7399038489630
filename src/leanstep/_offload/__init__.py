"""Moves a model's tables out of memory, and writes such a model back as plain files."""

from leanstep._offload.pretrained import save_pretrained
from leanstep._offload.tables import offload

__all__ = ["offload", "save_pretrained"]
