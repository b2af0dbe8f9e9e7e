"""Reads profiles into one columnar timeline, and sums a timeline up as a `Profile`."""
