"""The log and the progress bars, both on stderr."""

import logging
import sys

from tqdm import tqdm

from senet_gluon.environment.launcher import get_distributed_info
from senet_gluon.errors import FallbackWarning, escape_control_characters


class _Progress(logging.Handler):
    """Writes to whatever stderr is now, above any progress bar, and from rank 0 alone."""

    def emit(self, record: logging.LogRecord) -> None:
        shown_anyway = any(getattr(h, "stream", None) is sys.stderr for h in logging.root.handlers)
        if get_distributed_info().rank == 0 and not shown_anyway:
            tqdm.write(
                "\n".join(map(escape_control_characters, record.getMessage().split("\n"))), file=sys.stderr
            )


log = logging.getLogger("senet_gluon")
log.setLevel(log.level or logging.INFO)
log.addHandler(_Progress())


def log_fallback(consequence: str, cause: object) -> None:
    log.warning(FallbackWarning(f"{consequence}: {str(cause).rstrip('.')}."))


def create_progress_bar(total: int, description: str, done: int = 0) -> tqdm:
    """A bar counting images, which follows the logger's level. It is hidden if stderr is redirected."""
    return tqdm(
        total=total,
        initial=done,
        desc=description,
        unit="img",
        leave=False,
        delay=0.5,
        mininterval=0.25,
        disable=get_distributed_info().rank > 0
        or not log.isEnabledFor(logging.INFO)
        or not sys.stderr.isatty(),
    )
