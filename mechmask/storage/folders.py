"""An output folder that belongs to one run, so that the same command can go on and no other can overwrite it."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from mechmask.errors import InputError, require
from mechmask.storage.files import read_json, write_json

STATE = ".mechmask"
FORMAT = 1


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def computed_once(shared: Path, identity: Any, compute: Callable[[Path], Any]) -> tuple[Path, Any]:
    """A stage that several runs share: its folder, and what `compute(folder)` returned, as JSON.

    The first run to arrive computes it while the others wait. If that run dies, the next goes on from its work.
    """
    folder = shared / digest(identity)[:12]
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / "value.json").exists():
            write_json(folder / "value.json", compute(folder))
    return folder, read_json(folder / "value.json")


@contextmanager
def claim(out: Path, identity: Mapping[str, Any]) -> Iterator[Path]:
    """Hold `out` for the run that `identity` describes, and yield the folder for its private state.

    Only a hash of each part of the identity is stored, so the folder names no data and no protected term.
    """
    state, manifest = out / STATE, out / STATE / "run.json"
    require(out.is_dir() or not out.exists(), f"{out} is a file; --out must be a folder")
    foreign = not manifest.exists() and out.exists() and any(entry != state for entry in out.iterdir())
    require(not foreign, f"{out} already holds other files; choose a new or empty folder")
    state.mkdir(parents=True, exist_ok=True)
    lock, ours = FileLock(state / "lock"), {name: digest(value) for name, value in identity.items()}
    try:
        lock.acquire(blocking=False)
    except Timeout as error:
        raise InputError(f"{out} is in use by a run in progress") from error
    try:
        if manifest.exists():
            stored = read_json(manifest)
            require(stored.get("format") == FORMAT, f"{out} was written by a newer mechmask")
            # An option that is newer than the folder was off when the folder was written.
            theirs = {key: ours[key] if not identity[key] else None for key in ours} | stored["identity"]
            differing = [key for key in ours if theirs[key] != ours[key]]
            differing = ["command"] if "command" in differing else differing
            require(not differing, f"{out} holds another run, with other {', '.join(differing)}; choose a new folder")
        else:
            write_json(manifest, {"format": FORMAT, "identity": ours})
        yield state
    finally:
        lock.release()
