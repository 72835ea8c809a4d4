"""Lists the commands, and turns their errors into a line of text and an exit status."""

from __future__ import annotations

import sys

import typer

from convolt.cli.classify import classify
from convolt.cli.depth import depth
from convolt.cli.devices import devices
from convolt.cli.embed import embed
from convolt.cli.ggml import ggml
from convolt.cli.harness import compare, perf, support, test
from convolt.cli.interrupt import INTERRUPTED
from convolt.cli.matte import matte
from convolt.cli.report import report
from convolt.cli.run import run
from convolt.cli.segment import segment
from convolt.cli.streams import guarded_stderr, guarded_stdout
from convolt.cli.terminal import notify
from convolt.cli.tune import tune
from convolt.cli.upscale import upscale
from convolt.cli.vae import vae
from convolt.errors import Error, UsageError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.callback()
def convolt() -> None:
    """Convolution networks on any GPU."""


app.command()(classify)
app.command()(upscale)
app.command()(embed)
app.command()(depth)
app.command()(segment)
app.command()(matte)
app.add_typer(vae, name="vae")
app.command()(run)
app.command(context_settings={"allow_interspersed_args": False})(ggml)
app.command()(devices)
app.command()(test)
app.command()(perf)
app.command()(support)
app.command()(compare)
app.command()(tune)
app.command()(report)


@guarded_stderr()
def main() -> None:
    try:
        with guarded_stdout():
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
