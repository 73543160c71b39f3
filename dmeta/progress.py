"""Display the progress of a run or a study."""

import html
import sys
import time
from collections.abc import Callable
from typing import Any

from dmeta.errors import InputError

INITIAL_DELAY_SECONDS = 0.3  # shorter runs show nothing, and do not import rich
BAR_INTERVAL_SECONDS = 0.1
LINE_INTERVAL_SECONDS = 60.0


class Progress:
    """A bar on standard error in a terminal or a notebook, or else one line a minute."""

    def __init__(self, show: bool | None) -> None:
        if show not in (None, True, False):
            raise InputError(f"progress must be True, False or None, not {show!r}.")
        self._is_disabled = show is not None and not show
        self._uses_bar = show or sys.stderr.isatty() or _is_in_notebook()
        self._next_update_time = time.monotonic() + (
            INITIAL_DELAY_SECONDS if self._uses_bar else LINE_INTERVAL_SECONDS
        )
        self._bar: Any = None

    def update(self, describe: Callable[[], tuple[float | None, str]]) -> None:
        """If an update is due, show what `describe` returns: the completed fraction or None, and a text."""
        if self._is_disabled or time.monotonic() < self._next_update_time:
            return
        self._next_update_time = time.monotonic() + (
            BAR_INTERVAL_SECONDS if self._uses_bar else LINE_INTERVAL_SECONDS
        )
        fraction, text = describe()
        if not self._uses_bar:
            print(f"dmeta: {_format_line(fraction, text)}", file=sys.stderr, flush=True)
            return
        if self._bar is None:
            self._bar = _NotebookBar() if _is_in_notebook() else _TerminalBar()
        self._bar.show(fraction, text)

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()


def _is_in_notebook() -> bool:
    return "ipykernel" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


class _NotebookBar:
    """An updatable output. The notebook form of rich's bar would require ipywidgets."""

    def __init__(self) -> None:
        self._handle = sys.modules["IPython"].display.display({"text/plain": ""}, raw=True, display_id=True)

    def show(self, fraction: float | None, text: str) -> None:
        value = "" if fraction is None else f' value="{fraction:.3f}"'
        line = _format_line(fraction, text)
        self._handle.update(
            {"text/plain": line, "text/html": f"<progress{value}></progress> {html.escape(line)}"}, raw=True
        )

    def close(self) -> None:
        self._handle.update({"text/plain": ""}, raw=True)


class _TerminalBar:
    def __init__(self) -> None:
        from rich import progress
        from rich.console import Console

        self._bar = progress.Progress(
            progress.BarColumn(bar_width=20),
            progress.TaskProgressColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=sys.stdout.isatty(),
        )
        self._task_id = self._bar.add_task("", total=None)
        self._bar.start()

    def show(self, fraction: float | None, text: str) -> None:
        total = None if fraction is None else 1.0
        self._bar.update(self._task_id, total=total, completed=fraction, description=text, refresh=True)

    def close(self) -> None:
        self._bar.stop()


def _format_line(fraction: float | None, text: str) -> str:
    return text if fraction is None else f"{fraction:.0%}, {text}"
