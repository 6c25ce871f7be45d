"""Labelled arrays that save, load, subtract and draw themselves."""

import re
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import xarray as xr

import mechmask
from mechmask.data.encoding import Example, token_labels
from mechmask.errors import InputError, first_line, require
from mechmask.lens import Model
from mechmask.storage.files import whole_file

FORMAT = 1
PLACEHOLDER = "■"
_QUOTING = ("target", "versus", "swap")
"""The settings that hold the user's text."""
_KINDS: dict[str, type["Result"]] = {}


class Result:
    """An `xarray.Dataset`, in `data`, whose variables and settings are attributes.

    The result also stands for its main array: `result.shape`, `result[0]`, `result.mean("head")` and
    `np.asarray(result)` all work.
    """

    main: ClassVar[str]

    def __init_subclass__(cls) -> None:
        _KINDS[cls.__name__] = cls

    def __init__(self, data: xr.Dataset) -> None:
        self.data = data

    @classmethod
    def of(cls, model: Model, variables: dict[str, Any], coords: dict[str, Any], **settings: str | float) -> Self:
        origin = {"model": str(model.cfg.model_name), "mechmask": version("mechmask")}
        return cls(xr.Dataset(variables, coords, {**origin, **settings}))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "data":
            raise AttributeError(name)
        if name in self.data.variables:
            return self.data[name] if self.data[name].ndim else self.data[name].item()
        return self.data.attrs[name] if name in self.data.attrs else getattr(self.data[self.main], name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.data[self.main].values, dtype=dtype, copy=copy)

    def __getitem__(self, key: Any) -> xr.DataArray:
        return self.data[key] if isinstance(key, str) else self.data[self.main][key]

    def __len__(self) -> int:
        return len(self.data[self.main])

    def __sub__(self, other: Self) -> Self:
        """The difference of every value. Intervals and lists of likeliest tokens do not subtract, and are left out."""
        if type(other) is not type(self):
            return NotImplemented
        unwanted = [
            name
            for name in {*self.data.variables, *other.data.variables}
            if re.search("low$|high$|^alternative", str(name))
        ]
        mine, theirs = (result.data.drop_vars(unwanted, errors="ignore") for result in (self, other))
        same = mine.coords.equals(theirs.coords) and mine.attrs.get("site") == theirs.attrs.get("site")
        require(same, "these results cover different tokens, layers or sites, so they cannot be subtracted")
        return type(self)((mine - theirs).assign_attrs(mine.attrs, model=f"{self.model} − {other.model}", difference=1))

    def __repr__(self) -> str:
        sizes = ", ".join(f"{name}: {size}" for name, size in self.data[self.main].sizes.items())
        return f"{type(self).__name__}({sizes}) of {self.model}: {self.summary()}"

    def summary(self) -> str:
        """The largest value of the main array, and where it lies."""
        array = self.data[self.main]
        if array.isnull().all():
            return f"{self.main} is undefined"
        peak = array[np.unravel_index(np.nanargmax(array.values), array.shape)]
        return f"{self.main} peaks at {float(peak):.3g}, at " + ", ".join(f"{d} {peak[d].item()}" for d in array.dims)

    def top(self, count: int = 5) -> list[tuple[Any, ...]]:
        """The labels of the `count` largest values, such as (layer, head) pairs."""
        values = self.data[self.main].to_series().dropna()
        return [label if isinstance(label, tuple) else (label,) for label in values.nlargest(count).index]

    def _repr_html_(self) -> str:
        return mechmask.view(self)._repr_html_()  # resolved on first use, so that analyses load no plotting code

    def redacted(self) -> Self:
        """A copy with a placeholder for every protected token and for the target."""
        data = self.data.copy()
        if "token" in data.variables:  # where nothing marks the protected tokens, any may be one
            data["token"] = data["token"].where(~data["protected"] if "protected" in data else False, PLACEHOLDER)
        data = data.drop_vars("alternative", errors="ignore")
        return type(self)(data.assign_attrs({name: PLACEHOLDER for name in _QUOTING if name in data.attrs}))

    def save(self, path: str | Path) -> None:
        """Write a netCDF file, which `mm.load_result` and `xarray.load_dataset` both open."""
        with whole_file(path) as draft:
            self.data.assign_attrs(kind=type(self).__name__, format=FORMAT).to_netcdf(draft, engine="scipy")


def load_result(path: str | Path) -> Result:
    """Open a file written by a result's `save`."""
    try:
        data = xr.load_dataset(path, engine="scipy")
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"{path} cannot be opened as a saved result: {first_line(error)}") from error
    kind, stored = data.attrs.pop("kind", None), data.attrs.pop("format", None)
    require(kind in _KINDS and stored == FORMAT, f"{path} is not a result in format {FORMAT}, which this version reads")
    return _KINDS[kind](data)


def token_coords(model: Model, example: Example, positions: Sequence[int] | None = None) -> dict[str, Any]:
    """Index by position and label by token, so that a repeated token keeps each of its places."""
    positions = range(len(example)) if positions is None else positions
    labels = token_labels(model.tokenizer, (example.ids[position] for position in positions))
    return {
        "position": list(positions),
        "token": ("position", np.array([label.replace("\0", "␀") for label in labels], dtype=object)),
        "protected": ("position", [example.protected[position] for position in positions]),
    }


def require_protected(example: Example) -> None:
    require(isinstance(example, Example), "give an example from mm.encode(model.tokenizer, text, protect=[...])")
    require(any(example.protected), "the example has no protected token: no term given to mm.encode occurs in its text")
