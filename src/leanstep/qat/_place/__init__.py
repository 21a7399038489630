"""Deciding where a model's quantizers go."""
