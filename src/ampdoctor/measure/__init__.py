"""Starts and restarts the user's command, schedules blocks of steps, and decides when enough is known."""
