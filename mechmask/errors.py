"""The one error that mechmask raises for input it cannot use."""

from importlib import import_module
from typing import Any


class InputError(ValueError):
    """Something the user gave is unusable. The message names the cause; commands print it as one line."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def optional(module: str, extra: str) -> Any:
    """Import a library that only one of our extras installs."""
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(f'this needs {module}: in the mechmask checkout, run pip install ".[{extra}]"') from error


def first_line(error: BaseException) -> str:
    """A library's message, cut to fit inside one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
