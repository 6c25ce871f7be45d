"""The one error that mechmask raises for input it cannot use."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any


class InputError(ValueError):
    """Something the user gave is unusable. The message names the cause; commands print it as one line."""


class Unsupported(InputError):
    """The model's architecture does not allow what was asked."""


def require(condition: object, message: str, kind: type[InputError] = InputError) -> None:
    if not condition:
        raise kind(message)


@contextmanager
def refused_as(problem: str) -> Iterator[None]:
    """For a library's work on the user's model, which may fail with any kind of exception."""
    try:
        yield
    except InputError, MemoryError, OSError:
        raise
    except Exception as error:
        raise Unsupported(f"{problem}: {first_line(error)}") from error


def optional(module: str, extra: str) -> Any:
    """Import a library that only one of our extras installs."""
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(f'this needs {module}: in the mechmask checkout, run pip install ".[{extra}]"') from error


def first_line(error: BaseException) -> str:
    """A library's message, cut to fit inside one of ours."""
    first, *rest = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    return f"{first} {rest[0]}" if rest and first.endswith(":") else first  # the reason follows a heading
