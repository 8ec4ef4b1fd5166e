"""What the trainer prints on."""

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from masking_fast.train import ranks


def open_console() -> Console:
    """Names and paths are never wrapped, or read as markup. One process speaks for all."""
    quiet = not ranks.world().is_main_process
    return Console(markup=False, emoji=False, highlight=False, soft_wrap=True, quiet=quiet)


def progress_bar(console: Console) -> Progress:
    """A bar that vanishes when done, and that a log file never sees."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        refresh_per_second=4,
        disable=not console.is_terminal,
    )
