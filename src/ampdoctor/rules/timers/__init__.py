"""Why the script's own timing misleads."""
