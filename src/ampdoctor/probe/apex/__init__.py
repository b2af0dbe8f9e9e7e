"""NVIDIA's apex amp, on top of the adapter for PyTorch."""
