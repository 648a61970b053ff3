"""Suites of YAML cases: reading, running, checking for regressions and reporting.

No case runs if any case file is invalid.
"""
