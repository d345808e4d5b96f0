"""Hides what TensorFlow 1.15 says on every start. Errors and other warnings stay."""

import logging
import os
import re
import warnings

from gradwire.runtime.environment import apply_defaults

_NOTICES = re.compile(
    r"From .*(is deprecated|has been deprecated)"
    r"|\s*The TensorFlow contrib module will not be included",
    re.DOTALL,
)


def hide_startup_noise() -> None:
    """Call it before TensorFlow is imported, which reads its log level once."""
    apply_defaults(os.environ, {"TF_CPP_MIN_LOG_LEVEL": "1"})
    logging.getLogger("tensorflow").addFilter(_is_news)
    for category in (DeprecationWarning, FutureWarning):
        warnings.filterwarnings("ignore", category=category, module=r"tensor(flow|board)")


def _is_news(record: logging.LogRecord) -> bool:
    if record.levelno != logging.WARNING:
        return True
    try:
        return not _NOTICES.match(record.getMessage())
    except (TypeError, ValueError):
        return True  # A malformed call, which the handler reports.
