"""The one error that mechmask raises for input it cannot use."""


class InputError(ValueError):
    """Something the user gave is unusable. The message names the cause; commands print it as one line."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def first_line(error: BaseException) -> str:
    """A library's message, cut to fit inside one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
