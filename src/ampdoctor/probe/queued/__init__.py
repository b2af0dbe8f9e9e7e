"""What the adapters for JAX, TensorFlow and MXNet share: their work runs beside the script, on the CPU too."""
