"""The options that a config's dataclass has, and the files that give them values."""

import dataclasses
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

import tyro

from mechmask.errors import InputError, first_line, require
from mechmask.storage.shapes import depth

MOST_CONFIG_BYTES = 5_000_000
"""TOML is slow to read. A longer list of terms belongs in a file of its own."""
_MOST_DEPTH = 8
"""A sweep nests deepest: a table, an axis, and a list as one of its values."""
_LONG_DOTTED_KEY = re.compile(
    r"""(?:^|[\[{,])[ \t]*+(?:(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){100}""", re.M
)
"""tomllib takes memory for the square of a key's parts."""
_LARGEST_INTEGER = 2**63
"""TOML's own limit, which tomllib does not enforce."""


@dataclasses.dataclass(frozen=True)
class Option:
    name: str
    type: Any
    marks: tuple[Any, ...]

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def is_positional(self) -> bool:
        return get_args(tyro.conf.Positional[int])[1] in self.marks

    @property
    def is_repeated(self) -> bool:
        """Its flag stands before each value, as in `--protect a --protect b`."""
        return get_args(tyro.conf.UseAppendAction[int])[1] in self.marks

    @property
    def takes_several(self) -> bool:
        return any(get_origin(kind) in (list, tuple) for kind in _alternatives(self.type))

    @property
    def is_path(self) -> bool:
        return any(Path in (kind, *get_args(kind)) for kind in _alternatives(self.type))

    def accepts(self, value: Any) -> bool:
        """Whether a config file's value is of this option's type. A lone item stands for a list of one."""
        return _fits(value, self.type)


def options_of(kind: type) -> dict[str, Option]:
    """By name, through nested dataclasses."""
    options: dict[str, Option] = {}
    types, marked = get_type_hints(kind), get_type_hints(kind, include_extras=True)
    for name in (field.name for field in dataclasses.fields(kind) if field.init):
        if isinstance(types[name], type) and dataclasses.is_dataclass(types[name]):
            options |= options_of(types[name])
        else:
            marks = get_args(marked[name])[1:] if get_origin(marked[name]) is Annotated else ()
            options[name] = Option(name, types[name], marks)
    return options


def read_config(path: Path) -> dict[str, Any]:
    require(path.is_file(), f"{path}: no such file")
    require(path.stat().st_size <= MOST_CONFIG_BYTES, f"{path} is over the limit of {MOST_CONFIG_BYTES // 10**6} MB")
    too_deep, too_large = f"{path}: its lists or tables are nested too deep", f"{path}: an integer in it is too large"
    try:
        text = path.read_text(encoding="utf-8-sig")
        config = None if _LONG_DOTTED_KEY.search(text) else tomllib.loads(text)
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path}: not valid TOML in UTF-8: {first_line(error)}") from error
    except RecursionError as error:
        raise InputError(too_deep) from error
    except ValueError as error:  # Python's limit on the digits of an integer
        raise InputError(too_large) from error
    if config is None or depth(config) > _MOST_DEPTH:
        raise InputError(too_deep)
    require(_integers_fit(config), too_large)
    return config


def _integers_fit(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_integers_fit, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, int) or abs(value) <= _LARGEST_INTEGER


def _alternatives(annotation: Any) -> tuple[Any, ...]:
    """The members of a union, or else the type itself."""
    return (annotation,) if get_origin(annotation) in (None, list, tuple, Literal) else get_args(annotation)


def _fits(value: Any, annotation: Any) -> bool:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (list, tuple):
        return all(_fits(item, arguments[0]) for item in (value if isinstance(value, list) else [value]))
    if origin is not None:
        return value in arguments if origin is Literal else any(_fits(value, option) for option in arguments)
    return type(value) in {float: (int, float), Path: (str,)}.get(annotation, (annotation,))
