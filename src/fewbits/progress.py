"""Progress and notes, on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
LOG_SECONDS = 15


@contextmanager
def progress(title: str, shown: bool = True, start: float = 0.0) -> Iterator[Callable[[float], None]]:
    """Yields a function to call with the share done. A terminal or notebook gets a bar, and a log gets lines."""
    began = logged = time.monotonic()
    live = shown and (console.is_terminal or console.is_jupyter)
    columns = TextColumn(title), BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), TextColumn("left")
    bar = Progress(*columns, console=console, transient=True, refresh_per_second=2)
    task = bar.add_task(title, total=1, completed=start)  # type: ignore[arg-type]

    def update(done: float) -> None:
        nonlocal logged
        now = time.monotonic()
        if live:
            bar.update(task, completed=done)
        elif shown and done > start and now - logged > LOG_SECONDS:
            logged = now
            console.print(f"{title}: {done:.0%}, {(now - began) * (1 - done) / (done - start):.0f} s left")

    if live:
        bar.start()
    try:
        yield update
    finally:
        if live:
            bar.stop()
    if shown:
        console.print(f"{title}: done in {time.monotonic() - began:.1f} s")
