"""The daemon's log."""

from typing import Any

import structlog

_PRIORITIES = {"debug": 7, "info": 6, "warning": 4, "error": 3, "critical": 2}


def log_to_journal() -> None:
    """One line an event on standard output, with the priority prefix of sd-daemon(3)."""
    logfmt = structlog.processors.LogfmtRenderer(key_order=["event"], bool_as_flag=False)

    def render(logger: Any, method: str, event: Any) -> str:
        return f"<{_PRIORITIES.get(method, 3)}>{logfmt(logger, method, event)}"

    structlog.configure(
        processors=[structlog.processors.format_exc_info, render], cache_logger_on_first_use=True
    )
