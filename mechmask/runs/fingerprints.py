"""A hash of what a stage would compute with, so that a changed stage runs again and an unchanged one does not.

It follows a function's bytecode, its defaults, the values that it closes over, and the globals that it names, on
through the user's own helpers, classes and modules. An installed library is known by name alone. Comments and line
numbers do not count.
"""

import dis
import hashlib
import secrets
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FunctionType, LazyImportType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from mechmask.storage.checkpoints import Checkpoint
from mechmask.storage.files import file_digest
from mechmask.training import finetune
from mechmask.training.recipe import Recipe

LIBRARIES = ("mechmask", "torch", "transformers", "transformer-lens")
"""Those whose versions a run records. Another version may give other numbers."""

_PACKAGE = Path(__file__).resolve().parents[1]
_NOT_MEASURING = ("commands", "terminal", "views")
"""No number depends on these parts of mechmask."""
_INSTALLED = [_PACKAGE, *(Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib", "platlib"))]
_PLAIN = {type(None), bool, int, float, complex, str, bytes, range, type(...)}
"""A value of these types is told by its repr."""


@cache
def versions() -> dict[str, str]:
    return {library: version(library) for library in LIBRARIES}


def fingerprint(stage: Any) -> str:
    """An object may define `fingerprint_parts()`, which returns what it is known by."""
    try:
        return _Walk().hash([stage, versions(), _own_source()])
    except RecursionError:  # what cannot be followed to its end is never taken for unchanged
        return secrets.token_hex()


@cache
def _own_source() -> list[list[str]]:
    """In a checkout, mechmask itself changes while its version does not."""
    files = sorted(_PACKAGE.rglob("*.py"))
    return [file_digest(path) for path in files if path.relative_to(_PACKAGE).parts[0] not in _NOT_MEASURING]


class _Walk:
    def __init__(self) -> None:
        self.seen: dict[int, tuple[Any, str]] = {}
        """By id. Each value is kept alive, so that no other can take its id."""

    def hash(self, value: Any) -> str:
        if isinstance(value, LazyImportType):  # what `lazy import` binds until the name is first used
            value = value.resolve()
        if type(value) in _PLAIN:
            return repr(value)
        if id(value) not in self.seen:
            self.seen[id(value)] = (value, "cycle")
            parts = [type(value).__qualname__, *map(self.hash, self._parts(value))]
            self.seen[id(value)] = (value, hashlib.sha256("\0".join(parts).encode()).hexdigest())
        return self.seen[id(value)][1]

    def _parts(self, value: Any) -> list[Any]:
        if isinstance(value, type):
            own = [] if _is_installed(sys.modules.get(value.__module__)) else [_members(value), value.__bases__]
            return [value.__qualname__, *own]
        if isinstance(value, ModuleType):
            return [value.__name__] if _is_installed(value) else [_members(value)]
        if hasattr(type(value), "fingerprint_parts"):
            return [type(value), value.fingerprint_parts()]
        match value:
            case list() | tuple():
                return [type(value), *value]
            case set() | frozenset():
                return sorted(map(self.hash, value))
            case dict():
                return [type(value), *value.items()]
            case FunctionType():
                return _function_parts(value)
            case CodeType():
                return [value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_exceptiontable]
            case MethodType():
                return [value.__func__, value.__self__]
            case property():
                return [value.fget]
            case Path():
                return [str(value), file_digest(value) if value.is_file() else None]
            case Checkpoint():
                return [finetune.fingerprint(value)]
            case Recipe():
                return [finetune.result_settings(value)]
            case PreTrainedTokenizerBase():
                return [repr(sorted(value.get_vocab().items()))]
            case torch.nn.Module():
                return [type(value), dict(value.state_dict())]
            case torch.Tensor():
                raw = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
                return [str(value.dtype), tuple(value.shape), hashlib.sha256(raw.tobytes()).digest()]
            case np.ndarray() if value.dtype != object:
                return [str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).digest()]
        return [type(value), _state(value)]


def _function_parts(function: FunctionType) -> list[Any]:
    code = function.__code__
    closure = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a variable that has no value yet
            closure.append(cell.cell_contents)
    parts = [code, function.__defaults__, function.__kwdefaults__, closure]
    if _is_installed(sys.modules.get(function.__module__)):
        return [*parts, function.__module__]
    names: dict[str, Any] = {}
    for instruction in _instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            names[instruction.argval] = function.__globals__.get(instruction.argval)
        elif instruction.opname == "IMPORT_NAME":
            names[f"import {instruction.argval}"] = _own_module_file(instruction.argval)
    return [*parts, names]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Those of nested functions and comprehensions too."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _own_module_file(name: str) -> list[str] | None:
    """A module that is imported inside a function may not be loaded yet, so its file stands for it."""
    with suppress(ImportError, ValueError):
        if (spec := find_spec(name)) and spec.has_location and spec.origin and not _in_library(spec.origin):
            return file_digest(Path(spec.origin))
    return None


def _members(holder: type | ModuleType) -> dict[str, Any]:
    """What the user wrote in a class or a module, without what Python keeps there under names with underscores."""
    return {
        name: member
        for name, member in vars(holder).items()
        if not name.startswith(("__", "_abc_")) or (isinstance(member, FunctionType) and not _is_generated(member))
    }


def _is_generated(function: FunctionType) -> bool:
    """The methods that `dataclass` writes hold every default, such as the output folder."""
    return function.__code__.co_filename == "<string>" or hasattr(function, "__wrapped__")


def _state(value: Any) -> Any:
    if is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in fields(value)}
    if hasattr(value, "__wrapped__"):  # a cached function, a static method or a class method
        return value.__wrapped__
    try:
        reduced = value.__reduce_ex__(4)  # what `copy` would rebuild it from
    except Exception:  # an open file or a compiled object; each library refuses in its own way
        return dict(value) if isinstance(value, Mapping) else getattr(value, "__dict__", None)
    return reduced if isinstance(reduced, str) else [list(p) if isinstance(p, Iterator) else p for p in reduced]


def _is_installed(module: ModuleType | None) -> bool:
    """A module without a file is the user's, as a notebook is, unless Python has it built in."""
    if module is None or module.__name__ == "__main__":  # a profiler runs the user's script under its own module
        return False
    file = getattr(module, "__file__", None)
    return _in_library(file) if file else module.__name__.partition(".")[0] in sys.stdlib_module_names


@cache
def _in_library(file: str) -> bool:
    path = Path(file).resolve()
    return "site-packages" in path.parts or any(path.is_relative_to(folder) for folder in _INSTALLED)
