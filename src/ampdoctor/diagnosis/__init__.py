"""Judges measurements: from a record's figures to its findings, notes and verdict."""
