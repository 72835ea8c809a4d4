"""Prints lines for the user, with control characters escaped, since labels and names come from outside."""

from __future__ import annotations

import sys


def notify(message: str) -> None:
    sys.stderr.write(f"convolt: {printable(message)}\n")  # in one piece, as threads share the stream


def show(*lines: object) -> None:
    """Prints lines of results on stdout."""
    sys.stdout.write("".join(f"{printable(str(line))}\n" for line in lines))
    sys.stdout.flush()


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
