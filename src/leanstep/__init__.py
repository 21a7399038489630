"""Train models that are cheap to step and small to ship."""

__version__ = "0.1.0"
