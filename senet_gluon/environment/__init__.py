"""Process environment, read before MXNet loads: cores, launcher variables, CUDA libraries, logging."""

from senet_gluon.environment.cores import count_usable_cores, get_thread_count
from senet_gluon.environment.imports import block_imports, get_installed_version, import_extra
from senet_gluon.environment.launcher import get_distributed_info
from senet_gluon.environment.logs import create_progress_bar, log, log_fallback

__all__ = [
    "block_imports",
    "count_usable_cores",
    "create_progress_bar",
    "get_distributed_info",
    "get_installed_version",
    "get_thread_count",
    "import_extra",
    "log",
    "log_fallback",
]
