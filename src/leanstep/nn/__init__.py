"""Embedding tables that torch lacks."""

from leanstep.nn._collection import EmbeddingCollection

__all__ = ["EmbeddingCollection"]
