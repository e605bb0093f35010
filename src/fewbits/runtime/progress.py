"""Progress and notes, on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
LOG_SECONDS = 15


@contextmanager
def progress(title: str, shown: bool = True, start: float = 0.0) -> Iterator[Callable[..., None]]:
    """Yields a function to call with the share done, and a note. A terminal gets a bar, and a log lines."""
    began = logged = time.monotonic()
    live = shown and (console.is_terminal or console.is_jupyter)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        TextColumn("left"),
    )
    bar = Progress(*columns, console=console, transient=True, refresh_per_second=2)
    task = bar.add_task(title, total=1, completed=start)  # type: ignore[arg-type]

    def update(done: float, note: str = "") -> None:
        nonlocal logged
        now = time.monotonic()
        if live:
            bar.update(task, completed=done, description=f"{title} {note}")
        elif shown and (done > start or note) and now - logged > LOG_SECONDS:
            logged = now
            left = f"{done:.0%}, {(now - began) * (1 - done) / (done - start):.0f} s left" if done > start else ""
            console.print(f"{title}: {', '.join(filter(None, (note, left)))}")

    if live:
        bar.start()
    try:
        yield update
    finally:
        if live:
            bar.stop()
    if shown:
        console.print(f"{title}: done in {time.monotonic() - began:.1f} s")
