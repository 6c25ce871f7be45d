"""The `mechmask` command. Each subcommand is a module here, with a `Config` of its options and a `main`.

A command imports torch only once it runs, so that `--help` answers at once.
"""

import sys
from collections.abc import Sequence
from importlib import import_module

from mechmask.terminal.arguments import parse
from mechmask.terminal.exits import FAILED, guarded

COMMANDS = ("study", "preview", "train", "inspect", "diff", "audit", "scan", "repair", "sweep")


def main(arguments: Sequence[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or [""]
    modules = {command: import_module(f"{__name__}.{command}") for command in COMMANDS}
    if name in modules:
        return guarded(lambda: modules[name].main(parse(modules[name].Config, rest, f"mechmask {name}")))
    asked = name in ("-h", "--help")
    listed = "\n".join(f"  {command:9}{module.Config.__doc__}" for command, module in modules.items())
    usage = f"usage: mechmask COMMAND [OPTIONS]\n\nSee what loss masking does inside a language model.\n\n{listed}\n"
    ending = (
        f"error: there is no command {name!r}" if name and not asked else "mechmask COMMAND --help lists its options."
    )
    print(usage, ending, sep="\n", file=sys.stdout if asked else sys.stderr)
    return 0 if asked else FAILED
