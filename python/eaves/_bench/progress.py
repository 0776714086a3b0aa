"""A progress bar on standard error, shown only on a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from eaves._bench.optional import installed


@dataclass(frozen=True)
class Bar:
    start: Callable[[str], None]  # names what is being done now
    advance: Callable[[], None]


@contextmanager
def progress(steps: int) -> Iterator[Bar]:
    if not sys.stderr.isatty():
        yield Bar(lambda name: None, lambda: None)
    elif not installed("rich"):
        yield Bar(lambda name: print(f"{name} ...", file=sys.stderr), lambda: None)
    else:
        from rich.console import Console
        from rich.progress import Progress

        # Drawn only between steps: a refreshing thread would take a core from the code being timed.
        with Progress(console=Console(stderr=True), auto_refresh=False, transient=True) as bar:
            task = bar.add_task("", total=steps)
            yield Bar(
                lambda name: bar.update(task, description=name, refresh=True),
                lambda: bar.update(task, advance=1, refresh=True),
            )
