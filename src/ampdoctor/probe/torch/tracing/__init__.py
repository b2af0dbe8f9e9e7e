"""Finds a model's graphs with Dynamo, whose guards say on every call whether they still hold, and runs them faster."""
