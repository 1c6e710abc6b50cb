"""Errors that the user can fix, and helpers that explain them."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class UserError(ValueError):
    """Bad input. The message names the cause and the fix; commands print it without a traceback."""


class WriteError(OSError, UserError):
    """A file could not be written. `strerror` is the cause alone."""

    def __str__(self) -> str:
        return (
            f"could not write {self.filename} ({self.strerror}); free some space, correct the folder's permissions, "
            "or give another place"
        )


def suggestion(word: str, known: Iterable[str]) -> str:
    """Suggest the closest match for a misspelt name, or else list all the choices."""
    choices = sorted(known)
    close = difflib.get_close_matches(word, choices, n=1)
    return f"did you mean '{close[0]}'?" if close else f"choose from: {', '.join(choices)}"


@contextmanager
def about(key: str) -> Iterator[None]:
    """Prefix any `UserError` that is raised in this block with the setting that it concerns."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{key}: {error}") from error.__cause__


class Stopped(KeyboardInterrupt):
    """A signal ended the run, which has been saved."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status

    def _render_traceback_(self) -> list[str]:
        """Show only the message in a notebook."""
        return [str(self)]
