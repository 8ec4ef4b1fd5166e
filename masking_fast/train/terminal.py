"""What the trainer prints on."""

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn


def open_console() -> Console:
    """Names and paths are printed as they are: never wrapped, or read as markup."""
    return Console(markup=False, emoji=False, highlight=False, soft_wrap=True)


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
