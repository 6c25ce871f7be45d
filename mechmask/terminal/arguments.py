"""Reading a command's flags and config files into its dataclass, without dropping any value.

tyro converts the values and writes `--help`, but it keeps only the last of a repeated flag. So the values are
gathered here first, and tyro is given each option once. No refusal quotes a value, which may be a protected term.
"""

import io
import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import redirect_stderr
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import tyro

from mechmask.errors import InputError, require
from mechmask.terminal.options import Option, options_of, read_config
from mechmask.terminal.text import visible_lines

Values = dict[str, list[str]]
"""Every value that was given, by the option's name. A switch's is "True" or "False"."""

_CONFIG = Option("config", Path, ())
_PRESET = Option("preset", str, ())


def parse[T](
    kind: type[T],
    arguments: Sequence[str],
    prog: str,
    presets: Mapping[str, T] | None = None,
    files: Mapping[str, Mapping[str, Any]] | None = None,
) -> T:
    """Flags override `--config FILE.toml`, which overrides `--preset NAME`, which overrides the defaults.

    The values of a list add up instead, over repeated flags and all files. `files` are config files already read.
    """
    options = options_of(kind)
    description = f"{kind.__doc__}\n\n--config FILE.toml gives any of the options as keys, such as batch_size = 4."
    if presets:
        description += f" --preset picks the starting values: {' (the default) or '.join(presets)}."
    flagged, bare = _read_flags(arguments, options | {"config": _CONFIG} | ({"preset": _PRESET} if presets else {}))
    default: Any = tyro.MISSING_NONPROP
    if presets:
        name = _only(flagged.pop("preset", [next(iter(presets))]), "--preset is given")
        require(name in presets, f"--preset must be one of {', '.join(presets)}, not {name!r}")
        default = presets[name]
    if "help" in flagged:
        return _convert(kind, ["--help"], prog, description, default)

    configured: Values = defaultdict(list)
    for source, keys in ({p: read_config(Path(p)) for p in flagged.pop("config", [])} | dict(files or {})).items():
        for name, values in _read_keys(keys, options, source):
            configured[name] += values
    flagged |= _by_position(bare, [option for option in options.values() if option.is_positional], configured)
    given = [name for name in options if name in flagged or name in configured]
    positional, flags = list[str](), list[str]()
    for option in (options[name] for name in given):
        spelled = _spelled(option, flagged.get(option.name, []), configured.get(option.name, []))
        (positional if option.is_positional else flags).extend(spelled)
    return _convert(kind, positional + flags, prog, description, default)


def _read_flags(arguments: Sequence[str], options: Mapping[str, Option]) -> tuple[Values, list[str]]:
    """The flags' values, and the arguments that belong to no flag."""
    values: Values = defaultdict(list)
    bare, waiting = list[str](), deque(arguments)
    while waiting:
        argument = waiting.popleft()
        if argument in ("-h", "--help"):
            return {"help": []} | {name: given for name, given in values.items() if name == "preset"}, []
        if not argument.startswith("--"):
            bare.append(argument)
            continue
        flag, equals, attached = argument.partition("=")
        name = flag[2:].replace("-", "_")
        switch = options.get(name) or options.get(name.removeprefix("no_"))
        if switch and switch.type is bool:
            require(not equals, f"{flag} takes no value")
            values[switch.name].append(str(name == switch.name))
            continue
        flags = [option.flag for option in options.values() if not option.is_positional]
        require(name in options and not options[name].is_positional, f"there is no option {flag}{_hint(flag, flags)}")
        option, taken = options[name], [attached] if equals else []
        while waiting and not _is_flag(waiting[0]) and (not taken or _takes_all_that_follow(option)):
            taken.append(waiting.popleft())
        require(taken or _takes_all_that_follow(option), f"{flag} needs a value")
        values[name] += taken
    return values, bare


def _is_flag(argument: str) -> bool:
    return argument == "-h" or (argument.startswith("--") and argument[2:3].isalpha())


def _takes_all_that_follow(option: Option) -> bool:
    return option.takes_several and not option.is_repeated


def _read_keys(keys: Mapping[str, Any], options: Mapping[str, Option], source: str) -> Iterable[tuple[str, list[str]]]:
    for key, value in keys.items():
        name = key.replace("-", "_")
        require(name in options, f"{source}: unknown key {key!r}{_hint(name, options)}")
        require(options[name].accepts(value), f"{source}: this is not a value that {key} can take; see --help")
        yield name, [str(item) for item in (value if isinstance(value, list) else [value])]


def _by_position(bare: list[str], options: list[Option], configured: Values) -> Values:
    """Bare arguments fill the positional options in order; if they are too few, those that no file has filled."""
    if len(bare) < len(options):
        options = [option for option in options if option.name not in configured]
    if options and options[-1].takes_several:
        last = len(options) - 1
        return _by_position(bare[:last], options[:last], {}) | (
            {options[last].name: bare[last:]} if bare[last:] else {}
        )
    extra = len(bare) - len(options)
    require(
        extra <= 0, f"{extra} argument(s) belong to no option; quote a value that holds a space, or repeat its flag"
    )
    return {option.name: [value] for option, value in zip(options, bare, strict=False)}


def _spelled(option: Option, flagged: list[str], configured: list[str]) -> list[str]:
    """The option as tyro reads it."""
    if option.takes_several:
        values = configured + flagged
        if option.is_positional:
            return values
        if option.is_repeated:
            return [f"{option.flag}={value}" for value in values]
        return [option.flag, *(value for value in configured if value not in flagged), *flagged]
    value = (
        _only(flagged, f"{option.flag} is given") if flagged else _only(configured, f"config files give {option.name}")
    )
    if option.type is bool:
        return [option.flag if value == "True" else f"--no-{option.flag[2:]}"]
    return [value] if option.is_positional else [f"{option.flag}={value}"]


def _only(values: list[str], subject: str) -> str:
    require(len(set(values)) == 1, f"{subject} {len(set(values))} different values, and it takes one")
    return values[0]


def _hint(word: str, known: Iterable[str]) -> str:
    return "".join(f"; did you mean {close!r}?" for close in get_close_matches(word, list(known), 1))


def _convert[T](kind: type[T], arguments: list[str], prog: str, description: str, default: Any) -> T:
    style = (tyro.conf.OmitArgPrefixes, tyro.conf.DisallowNone)
    try:
        with redirect_stderr(complaint := io.StringIO()):
            return tyro.cli(kind, args=arguments, prog=prog, default=default, description=description, config=style)
    except SystemExit as stop:
        cause = stop.__context__ and stop.__context__.__context__
        if isinstance(cause, InputError):  # a config refused its values, which tyro would print as a box
            raise cause from None
        print(visible_lines(complaint.getvalue()), end="", file=sys.stderr)
        raise
