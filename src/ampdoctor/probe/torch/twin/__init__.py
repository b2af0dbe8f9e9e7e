"""One run of a twin pair: it starts from a seed, and reports its batches, its losses and how its state moved."""
