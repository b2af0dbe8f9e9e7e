"""The twin run: the user's command starts twice from one seed, and the two jobs are compared."""
