"""The part of ampdoctor that lives inside the user's process.

It uses the standard library and the user's framework alone, on Python 3.9+ and torch 2.0+. It is loaded by path,
together with `remedies`, under the package name `_ampdoctor`, so the imports of both are relative.
"""
