"""Why half precision computes the wrong thing."""
