"""The adapter for TensorFlow 2. It has variants only through Keras 3."""
