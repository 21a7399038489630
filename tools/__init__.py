"""Maintainers' scripts. Run one from the repository's root with `python -m tools.NAME`."""
