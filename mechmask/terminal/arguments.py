"""A command's options: flags from a dataclass, and a config file."""

import dataclasses
import io
import sys
import tomllib
from collections.abc import Mapping, Sequence
from contextlib import redirect_stderr
from itertools import chain, takewhile
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

import tyro

from mechmask.errors import InputError, first_line, require

T = TypeVar("T")


def parse(kind: type[T], arguments: Sequence[str], prog: str, presets: Mapping[str, T] | None = None) -> T:
    """Flags override `--config FILE.toml`, which overrides `--preset NAME`, which overrides the defaults."""
    arguments = list(arguments)
    description = f"{kind.__doc__}\n\n--config FILE.toml gives any of the options as keys, such as batch_size = 4."
    default: Any = tyro.MISSING_NONPROP
    if presets:
        name = _take(arguments, "--preset") or next(iter(presets))
        require(name in presets, f"--preset must be one of {', '.join(presets)}, not {name!r}")
        default = presets[name]
        description += f" --preset picks the starting values: {' (the default) or '.join(presets)}."
    if path := _take(arguments, "--config"):
        arguments = _ordered(as_flags(kind, read_config(Path(path)), path, skip=arguments), arguments)
    style = (tyro.conf.OmitArgPrefixes, tyro.conf.DisallowNone)
    try:
        with redirect_stderr(complaint := io.StringIO()):
            return tyro.cli(kind, args=arguments, prog=prog, default=default, description=description, config=style)
    except SystemExit as stop:
        cause = stop.__context__ and stop.__context__.__context__
        if isinstance(cause, InputError):  # a config refused its values, which tyro would print as a box
            raise cause from None
        print(complaint.getvalue(), end="", file=sys.stderr)
        raise


def _ordered(*lists: list[str]) -> list[str]:
    """Leading positional arguments first, where no flag of several values can swallow them."""
    leading = [list(takewhile(lambda argument: not argument.startswith("-"), part)) for part in lists]
    return [*chain(*leading), *chain(*(part[len(first) :] for part, first in zip(lists, leading, strict=True)))]


def read_config(path: Path) -> dict[str, Any]:
    require(path.is_file(), f"{path}: no such file")
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path}: not valid TOML in UTF-8: {first_line(error)}") from error


def as_flags(kind: type, values: Mapping[str, Any], source: str, skip: Sequence[str] = ()) -> list[str]:
    """A config's keys as the flags that they stand for. Unknown keys and values of the wrong type are errors."""
    from difflib import get_close_matches

    known, flags = _options(kind), list[str]()
    given = {argument.partition("=")[0].replace("_", "-").replace("--no-", "--") for argument in skip}
    for key, value in values.items():
        name, flag = key.replace("-", "_"), "--" + key.replace("_", "-")
        hint = "".join(f"; did you mean {close!r}?" for close in get_close_matches(name, known, 1))
        require(name in known, f"{source}: unknown key {key!r}{hint}")
        require(_fits(value, known[name]), f"{source}: {value!r} is not a value that {key} can take")
        items = [str(item) for item in (value if isinstance(value, list) else [value])]
        if _is_positional(kind, name):
            flags = items + flags
        elif get_origin(known[name]) is list:  # these add to the flags, so that no protected term is lost
            flags += [f"{flag}={item}" for item in items]
        elif flag in given:
            continue
        elif isinstance(value, bool):
            flags.append(flag if value else "--no-" + flag[2:])
        else:
            flags += [flag, *items] if isinstance(value, list) else [f"{flag}={value}"]
    return flags


def _options(kind: type) -> dict[str, Any]:
    """Each option's type, through nested dataclasses."""
    options: dict[str, Any] = {}
    for name, annotation in get_type_hints(kind).items():
        options |= _options(annotation) if dataclasses.is_dataclass(annotation) else {name: annotation}  # type: ignore[arg-type]
    return options


def _is_positional(kind: type, name: str) -> bool:
    marks = getattr(get_type_hints(kind, include_extras=True).get(name), "__metadata__", ())
    return get_args(tyro.conf.Positional[int])[1] in marks


def _fits(value: Any, annotation: Any) -> bool:
    origin, options = get_origin(annotation), get_args(annotation)
    if origin in (list, tuple):
        return all(_fits(item, options[0]) for item in (value if isinstance(value, list) else [value]))
    if origin is not None:
        return value in options if origin is Literal else any(_fits(value, option) for option in options)
    return type(value) in {float: (int, float), Path: (str,)}.get(annotation, (annotation,))


def _take(arguments: list[str], flag: str) -> str | None:
    """Remove `flag` and its value from `arguments`, and return the value."""
    for index, argument in enumerate(arguments):
        if argument.startswith(f"{flag}="):
            return arguments.pop(index).partition("=")[2]
        if argument == flag:
            require(index + 1 < len(arguments), f"{flag} needs a value")
            del arguments[index]
            return arguments.pop(index)
    return None
