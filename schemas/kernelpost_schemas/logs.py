"""The log format of the service and the workers. Each record is one line of JSON on standard error."""

import logging
import os
from datetime import UTC, datetime

from pydantic_core import to_json

_STANDARD_ATTRIBUTES = {*vars(logging.makeLogRecord({})), "message", "color_message"}


class JsonFormatter(logging.Formatter):
    """Formats a record as a JSON object. Each entry of the call's `extra`, such as a job's id, becomes a field."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **{name: value for name, value in vars(record).items() if name not in _STANDARD_ATTRIBUTES},
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return to_json(entry, fallback=str).decode()


def configure_logging() -> None:
    """Log Kernelpost's records from `KERNELPOST_LOG_LEVEL` (default `info`) up, and libraries' from `warning` up."""
    level = logging.getLevelNamesMapping().get(os.environ.get("KERNELPOST_LOG_LEVEL", "").upper(), logging.INFO)
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(level=max(level, logging.WARNING), handlers=[handler], force=True)
    for package in ("kernelpost", "kernelpost_hosting", "kernelpost_service", "kernelpost_store", "kernelpost_workers"):
        logging.getLogger(package).setLevel(level)
