"""The errors that users see."""

from collections.abc import Sequence


class SenetError(ValueError):
    """A problem that the user can fix. The message names the cause and the fix."""


class FallbackWarning(UserWarning):
    """Logged, as the record's `msg`, when an optimized path is replaced by a slower one."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped training, after its progress was saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def escape_control_characters(text: object) -> str:
    """Escape control characters, so that a label or a file name can't drive the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def format_list(items: Sequence[object], max_count: int = 8) -> str:
    """The first few items, for a message."""
    rest = f" and {len(items) - max_count} more" if len(items) > max_count else ""
    return ", ".join(escape_control_characters(item) for item in items[:max_count]) + rest


def get_error_summary(error: BaseException) -> str:
    """The cause of an error, without MXNet's C++ stack trace."""
    lines = [line for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    return next((line for line in lines if "MXNetError:" in line and "Traceback" not in line), lines[0])
