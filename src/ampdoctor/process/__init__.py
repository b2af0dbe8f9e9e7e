"""Starts, restarts and ends the user's command, and talks to the probe inside it."""
