"""Runs a command in this process."""

import sys
from unittest import mock

import pytest

from convolt.cli.main import main


def run_command(capsys, *arguments):
    """Runs `convolt` with these arguments, and returns its exit status, stdout and stderr."""
    with mock.patch.object(sys, "argv", ["convolt", *map(str, arguments)]), pytest.raises(SystemExit) as end:
        main()
    return end.value.code, *capsys.readouterr()
