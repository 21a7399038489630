"""Embedding tables that torch lacks."""

from leanstep.nn._collection import EmbeddingCollection
from leanstep.nn._config import FeatureConfig, TableConfig
from leanstep.nn._dynamic import DynamicEmbedding, DynamicEmbeddingBag
from leanstep.nn._hashing import hash_ids

__all__ = [
    "DynamicEmbedding",
    "DynamicEmbeddingBag",
    "EmbeddingCollection",
    "FeatureConfig",
    "TableConfig",
    "hash_ids",
]
