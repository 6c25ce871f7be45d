"""Messages and progress bars, on standard error."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from mechmask.terminal.text import visible, visible_lines


class _TextConsole(Console):
    """Messages quote the user's text, so nothing in them is taken as a terminal's command."""

    def print(self, *objects: Any, **options: Any) -> None:
        super().print(*(visible_lines(item) if isinstance(item, str) else item for item in objects), **options)


console = _TextConsole(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_busy = ContextVar("busy", default=False)

QUIET_SECONDS = 2
"""Work that ends sooner shows no bar."""
LOG_SECONDS = 20
"""The time between two lines of progress in a log file."""


@contextmanager
def bar(description: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yield `advance(steps)`. Quick work and work inside another bar show nothing; a log file gets plain lines."""
    if _busy.get():
        yield lambda steps: None
        return
    description = visible(description)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    progress = Progress(*columns, TextColumn("left"), TimeRemainingColumn(), console=console)
    task_id = progress.add_task(description, total=total, completed=done)
    task, next_report = progress.tasks[0], float(QUIET_SECONDS)

    def advance(steps: int) -> None:
        nonlocal next_report
        progress.advance(task_id, steps)
        if (task.elapsed or 0) < next_report or task.time_remaining is None or task.finished:
            return
        next_report = (task.elapsed or 0) + LOG_SECONDS
        if console.is_terminal or console.is_jupyter:
            progress.start()
        else:
            console.print(f"{description}: {task.completed:.0f}/{total}, {task.time_remaining:.0f} s left")

    token = _busy.set(True)
    try:
        yield advance
    finally:
        _busy.reset(token)
        if progress.live.is_started:
            progress.stop()


def track[T](items: Sequence[T], description: str) -> Iterator[T]:
    with bar(description, len(items)) as advance:
        for item in items:
            yield item
            advance(1)
