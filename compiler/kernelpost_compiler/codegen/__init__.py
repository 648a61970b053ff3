"""Prints kernel IR as source text. A backend supplies the dialect."""
