"""A progress bar with rate and time left. In a log, where nothing can be redrawn, it is lines."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

_LINE_EVERY_S = 10


@contextmanager
def progress_bar(total: int, already: int) -> Iterator[Callable[[int, int], None]]:
    """Yields the function that takes this run's rows and errors so far."""
    console, began, printed = Console(stderr=True), time.monotonic(), 0.0

    def show(rows: int, errors: int) -> None:
        nonlocal printed
        now, done = time.monotonic(), already + rows
        rate = rows / (now - began)
        left = timedelta(seconds=round((total - done) / rate) if rate else 0)
        line = f"{done:,}/{total:,} rows, {rate:,.2f} rows/s, {left} left, {errors:,} errors"
        bar.update(task, completed=done, description=line)
        if not console.is_terminal and (done == total or now - printed >= _LINE_EVERY_S):
            console.print(
                f"[{'#' * (20 * done // total):.<20}] {line}", markup=False, soft_wrap=True
            )
            printed = now

    columns = BarColumn(), TextColumn("{task.description}")
    with Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task(f"{already:,}/{total:,} rows", total=total, completed=already)
        yield show
