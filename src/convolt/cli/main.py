"""Lists the commands, and turns their errors into a line of text and an exit status."""

from __future__ import annotations

import functools
import sys
from importlib import import_module

import typer

from convolt.cli.interrupt import INTERRUPTED
from convolt.cli.streams import guarded_stderr, guarded_stdout
from convolt.cli.terminal import notify
from convolt.errors import Error, UsageError

# In the order of the help. Each is the function of that name in the module of that name, or in `harness`.
_COMMANDS = (
    *("classify", "upscale", "embed", "depth", "segment", "matte", "vae", "run", "convert", "ggml"),
    *("models", "devices", "test", "perf", "support", "compare", "tune", "report"),
)
_IN_HARNESS = ("test", "perf", "support", "compare")
_SETTINGS = {"ggml": {"allow_interspersed_args": False}}


def convolt() -> None:
    """Convolution networks on any GPU."""


@functools.cache
def app_for(word: str | None) -> typer.Typer:
    """Imports only the command that the first word names, or every command if it names none."""
    app = typer.Typer(
        callback=convolt,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in [word] if word in _COMMANDS else _COMMANDS:
        command = getattr(import_module(f"convolt.cli.{'harness' if name in _IN_HARNESS else name}"), name)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(context_settings=_SETTINGS.get(name))(command)
    return app


def __getattr__(name: str) -> typer.Typer:
    """Offers `app`, which has every command."""
    if name != "app":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return app_for(None)


@guarded_stderr()
def main() -> None:
    try:
        with guarded_stdout():
            app = app_for(sys.argv[1] if sys.argv[1:] else None)
            # Commands expand patterns themselves, alike on every system, and keep track of subfolders.
            app(prog_name="convolt", windows_expand_args=False)
    except Error as error:
        notify(str(error))
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except MemoryError:
        notify("there is not enough memory")
        sys.exit(1)
    except BrokenPipeError:  # the reader has had enough, as `head` does
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
