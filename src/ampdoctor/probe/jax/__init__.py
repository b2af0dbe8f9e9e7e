"""The adapter for JAX, and so for Flax, Optax, Equinox and Keras on JAX."""
