"""The saved form of a diagnosis. Every report is rendered from a `Record` and nothing else."""
