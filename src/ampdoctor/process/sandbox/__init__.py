"""Keeps a measured job from changing files, sending anything, or leaving anything behind."""
