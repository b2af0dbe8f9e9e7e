"""Edits of the user's source. They are tried on copies, and never written into the user's files."""
