"""Searches for the fastest setting that keeps the numbers, and writes it down as a recipe or a patch."""
