"""Brings measurements and rules together into a record: one file for each kind of input."""
