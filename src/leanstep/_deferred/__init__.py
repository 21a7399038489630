"""Rows that are behind: which they are, and the guard that keeps anyone from seeing them so."""
