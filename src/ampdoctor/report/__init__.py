"""Renders a record. `document` decides what is said; each other file is one format."""
