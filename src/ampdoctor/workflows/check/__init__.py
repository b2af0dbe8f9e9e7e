"""Judges a machine and its build, and writes the script that shows a slowdown on any other."""
