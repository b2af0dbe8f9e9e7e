"""The adapter for MXNet 1.x Gluon."""
