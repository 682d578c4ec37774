"""The `plait` command."""

import os
import sys
import warnings
from functools import partial
from typing import Annotated, NoReturn

import typer

from plait import Error, __version__
from plait.cli import _bench, _bench_comm, _chat, _generate, _info, _perplexity, _quantize, _rec, _serve, _tune
from plait.cli._terminal import report

__all__ = ["main"]


def main() -> NoReturn:
    """Run the command line. Every failure that a user can cause is one line on stderr."""
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = partial(_show_warning, set())
            sys.exit(_application()(sys.argv[1:] or ["--help"], prog_name="plait", standalone_mode=False))
    except typer.TyperException as error:
        _fail(error.format_message(), error.exit_code)
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error))
    except (Error, ValueError, TypeError) as error:
        _fail(str(error))
    except MemoryError:
        _fail("out of memory")
    except KeyboardInterrupt:
        sys.exit(130)


def _application() -> typer.Typer:
    bench = typer.Typer(help="Measure speed on this machine.")
    bench.command("generate")(_bench.generate)
    bench.command("comm")(_bench_comm.comm_command)
    rec = typer.Typer(help="Recommend each user's next items, from files of events.")
    rec.command(cls=_rec.TrainCommand)(_rec.train)
    rec.command()(_rec.suggest)
    rec.command()(_rec.similar)
    rec.command()(_rec.serve)

    plait = typer.Typer(
        help="Run large generative and sparse models on the hardware you already have.",
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    plait.callback()(_common_flags)
    plait.command()(_generate.generate)
    plait.command()(_chat.chat)
    plait.command()(_serve.serve)
    plait.command()(_perplexity.perplexity)
    plait.command()(_quantize.quantize)
    plait.command()(_tune.tune)
    plait.add_typer(rec, name="rec")
    plait.add_typer(bench, name="bench")
    plait.command()(_info.info)
    return plait


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"plait {__version__}", flush=True)
        raise typer.Exit


def _common_flags(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def _show_warning(shown: set[str], message: Warning | str, *origin: object, **more: object) -> None:
    """Once, and without the line of our code that Python would print."""
    if str(message) not in shown:
        shown.add(str(message))
        report(f"plait: warning: {message}")


def _fail(message: str, status: int = 1) -> NoReturn:
    report(f"plait: {message}")
    sys.exit(status)
