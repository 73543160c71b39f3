"""Tell the user which kernels are being compiled."""

import contextvars
import functools
import logging

from dmeta.jit.cache import CACHE_DIRECTORY

log = logging.getLogger("dmeta")

is_reporting = contextvars.ContextVar("is_reporting", default=False)


def report_compilation(label: str) -> None:
    """Log the kernel `label` if `is_reporting` is set. A warning is shown without logging configuration."""
    if is_reporting.get():
        _report_cache_directory()
        log.warning("  %s", label)


@functools.cache
def _report_cache_directory() -> None:
    log.warning("Compiling the kernels that are not yet in %s:", CACHE_DIRECTORY)
