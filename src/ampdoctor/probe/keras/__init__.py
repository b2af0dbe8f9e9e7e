"""Keras 3 on any backend. The backend's adapter finds and times the step; this sets the dtype policy."""
