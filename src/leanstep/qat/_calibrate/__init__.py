"""Choosing ranges and forms from data."""
