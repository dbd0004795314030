"""The `popcnn` command. Each subcommand parses its flags, calls the library, and prints.

A subcommand imports NumPy and the engine only when it runs, so that help is quick.
"""

from __future__ import annotations

import io
import sys
import warnings
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from popcnn.cli import convert, reports, run, train
from popcnn.cli.terminal import report_error, show_warning
from popcnn.errors import PopcnnError
from popcnn.training.workers import is_first_to_report

__all__ = ["main"]


class _Commands(TyperGroup):
    """Under `torchrun`, an error that several workers share is reported once."""

    def get_help_option(self, ctx: Any) -> Any:
        if option := super().get_help_option(ctx):
            option.default = False  # to check a None, Typer would import Pydantic, which is slow
        return option

    def invoke(self, ctx: Any) -> Any:
        try:
            try:
                return super().invoke(ctx)
            finally:
                print(end="", flush=True)  # here, Typer takes a closed pipe quietly
        except Exception as error:
            if isinstance(error, typer.Exit) or is_first_to_report(str(error)):
                raise
            raise typer.Exit(getattr(error, "exit_code", 1)) from None


app = typer.Typer(
    cls=_Commands,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(run.run)
app.command()(convert.convert)
app.command()(convert.export)
app.command()(reports.summary)
app.command()(reports.check)
app.command("eval")(reports.evaluate)
app.command()(reports.bench)
app.command()(train.train)
app.command()(reports.devices)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"popcnn {version('popcnn')}")
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Trains and runs low-bit convolutional networks on CPUs and NVIDIA GPUs."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # labels may be in any script
    warnings.showwarning = show_warning
    try:
        app(prog_name="popcnn")
    except (PopcnnError, OSError) as error:
        report_error(str(error))
        sys.exit(1)
    except MemoryError:
        report_error("there is not enough memory. Use a smaller batch or model")
        sys.exit(1)
