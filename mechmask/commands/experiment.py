"""An experiment's own command line."""

import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import mechmask as mm
from mechmask.errors import InputError, require
from mechmask.runs.experiment import Experiment
from mechmask.terminal.arguments import parse
from mechmask.terminal.exits import guarded


def run_experiment[C: Experiment](
    kind: type[C],
    run: Callable[[C], mm.Run],
    report: Callable[[mm.Run], mm.Report] | None = None,
    *,
    presets: Mapping[str, C] | None = None,
    arguments: Sequence[str] | None = None,
) -> int:
    """Read the flags into a config of this `kind`, run it, and publish its report. Returns the exit code.

    The default report shows every finding. `--preset` picks the starting values among `presets`.
    """

    def command(config: C) -> None:
        draw = report or mm.views.overview
        page = _redrawn(config, draw) if config.redraw else draw(run(config))
        page.publish(config.out, figures=True)

    return run_command(kind, command, presets=presets, arguments=arguments)


def run_command[T](
    kind: type[T],
    command: Callable[[T], int | None],
    *,
    presets: Mapping[str, T] | None = None,
    arguments: Sequence[str] | None = None,
) -> int:
    """For a script that is no experiment: read the flags into any dataclass, and end any error in one line."""
    given = sys.argv[1:] if arguments is None else arguments
    return guarded(lambda: command(parse(kind, given, f"python {Path(sys.argv[0]).name}", presets)))


def _redrawn(config: Experiment, draw: Callable[[mm.Run], mm.Report]) -> mm.Report:
    finished = mm.load_run(config.out)
    theirs = finished.results["command"]
    require(theirs == config.command, f"{config.out} holds the results of {theirs}")
    shows_data = config.has_own_data and not finished.results.get("redacted")
    require(config.reveal or not shows_data, "these results show your data; to hide it, run without --redraw")
    require(not (config.reveal and finished.results.get("redacted")), "to reveal the data, run without --redraw")
    try:
        return draw(finished)
    except (LookupError, TypeError, AttributeError) as error:
        cause = f"{type(error).__name__}: {error}"
        raise InputError(f"{config.out}: results.json does not hold what this report needs ({cause})") from error
