"""Looks at the tensors of single operators: their range, their rounding and their memory."""
