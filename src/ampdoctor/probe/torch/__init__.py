"""The adapter for PyTorch. Its private and version-dependent calls are in `compat` and `tracing.dynamo`."""
