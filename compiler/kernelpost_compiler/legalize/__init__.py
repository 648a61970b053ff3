"""Passes on kernel IR that replace the types and operations that a language lacks with ones that it has."""
