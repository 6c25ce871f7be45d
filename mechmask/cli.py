"""The `mechmask` command. Each subcommand imports what it needs, so that `--help` answers at once."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from mechmask import commands
from mechmask.commandline import FAILED, guarded, parse
from mechmask.errors import require


def _study(options: commands.Study) -> None:
    from mechmask import study

    study.report(study.run(options)).publish(options.out)


def _preview(options: commands.Preview) -> None:
    from mechmask.views import preview

    _, corpus = _read(options)
    preview.print_json(corpus) if options.json else preview.show(corpus, options.limit)


def _train(options: commands.Train) -> None:
    from mechmask.progress import console
    from mechmask.training.finetune import train

    checkpoint, corpus = _read(options)
    console.print(corpus.describe())
    train(checkpoint, corpus.examples, options.out, condition=options.condition, recipe=options.recipe)
    console.print(f"The checkpoint is in {options.out}")


def _read(options: commands.Preview | commands.Train) -> Any:
    from mechmask.checkpoints import Checkpoint
    from mechmask.data.corpus import read_corpus

    checkpoint = Checkpoint.open(options.model, trust_remote_code=options.trust_remote_code)
    return checkpoint, read_corpus(options.data, checkpoint.tokenizer, options.protection, options.reading)


def _inspect(options: commands.Inspect) -> None:
    is_page = options.out.suffix.lower() in (".html", ".htm") and not options.out.is_dir()
    require(is_page, f"--out must name an .html file, not {options.out}")
    from mechmask.inspector import inspect
    from mechmask.progress import console

    inspect(**{name: value for name, value in vars(options).items() if name != "out"}).save(options.out)
    console.print(f"The page is {options.out}")


def _audit(options: commands.Audit) -> None:
    from mechmask import auditor
    from mechmask.views.audit import report

    report(auditor.run(options)).publish(options.out)


def _scan(options: commands.Scan) -> int:
    from mechmask import scanner
    from mechmask.views.scan import report

    finished = scanner.run(options)
    report(finished).publish(options.out)
    return 1 if finished.results["findings"] else 0


def _sweep(options: commands.Sweep) -> int:
    from mechmask.sweep import sweep

    return 1 if sweep(options)["failed"] else 0


_COMMANDS: dict[str, tuple[type, Callable[[Any], int | None]]] = {
    "study": (commands.Study, _study),
    "preview": (commands.Preview, _preview),
    "train": (commands.Train, _train),
    "inspect": (commands.Inspect, _inspect),
    "audit": (commands.Audit, _audit),
    "scan": (commands.Scan, _scan),
    "sweep": (commands.Sweep, _sweep),
}


def main(arguments: Sequence[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or [""]
    if name in _COMMANDS:
        kind, command = _COMMANDS[name]
        return guarded(lambda: command(parse(kind, rest, f"mechmask {name}")))
    asked = name in ("-h", "--help")
    listed = "\n".join(f"  {command:9}{kind.__doc__}" for command, (kind, _) in _COMMANDS.items())
    usage = f"usage: mechmask COMMAND [OPTIONS]\n\nSee what loss masking does inside a language model.\n\n{listed}\n"
    ending = (
        f"error: there is no command {name!r}" if name and not asked else "mechmask COMMAND --help lists its options."
    )
    print(usage, ending, sep="\n", file=sys.stdout if asked else sys.stderr)
    return 0 if asked else FAILED
