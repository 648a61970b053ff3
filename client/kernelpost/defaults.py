"""Default settings. This module imports nothing, so the command line can load it without slowing `--help`."""

DEFAULT_URL = "http://127.0.0.1:8000"
