"""Keeps the passwords and keys that URLs may hold out of logs and messages."""

import logging
import re

# Up to the last `@`, because people leave a `/` or an `@` in a password unescaped.
_USER_AND_PASSWORD = re.compile(r"(?<=://)(?:[^\s/:]*:\S*|[^\s/]*)@")
_QUERY = re.compile(r"(://[^\s?]*\?)[^\s'\"]+")


def redacted(text: str) -> str:
    """Returns the text with the user, password and query of each URL in it replaced by `***`."""
    return _QUERY.sub(r"\1***", _USER_AND_PASSWORD.sub("***@", text))


def redact_logs_of(*loggers: str) -> None:
    """Makes the named loggers hide the user, password and query of the URLs in their messages."""
    for name in loggers:
        logging.getLogger(name).addFilter(_redact)


def _redact(record: logging.LogRecord) -> bool:
    """Hides the user, password and query of the URLs in a log record's message, in place.

    It is a logging filter, and always returns True to keep the record.
    """
    message = record.getMessage()
    if (safe := redacted(message)) != message:
        record.msg, record.args = safe, None
    return True
