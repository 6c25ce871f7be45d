"""An output folder that belongs to one run, so that the same command can resume and no other can overwrite it."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from mechmask.errors import InputError, require
from mechmask.storage.files import read_json, require_shape, write_json
from mechmask.storage.signing import DEFAULT_KEY_FILE, KEY_VARIABLE, Signer, current_key, digest
from mechmask.terminal.progress import console

__all__ = ["STATE", "claim", "digest", "holds_any", "numbered"]

STATE = ".mechmask"
"""The subfolder for what a run needs in order to resume."""
FORMAT = 2
"""Of `run.json`. Format 1 held plain hashes."""

_MANIFEST = {"salt": str, "key": str, "identity": {str: str}}


@contextmanager
def claim(out: Path, identity: Mapping[str, Any], finished: Sequence[str] = ("config.json",)) -> Iterator[Signer]:
    """Hold `out` for the run that `identity` describes, and yield what signs anything else that it stores.

    Only a signature of each part of the identity is stored. The folder of another run is refused if it holds
    finished work, which is any file that matches a pattern in `finished`. Otherwise that run's state is dropped.
    """
    state = out / STATE
    require(out.is_dir() or not out.exists(), f"{out} is a file; --out must be a folder")
    foreign = not (state / "run.json").exists() and out.exists() and any(entry != state for entry in out.iterdir())
    require(not foreign, f"{out} already holds other files; choose a new or empty folder")
    signer = Signer.fresh()
    state.mkdir(parents=True, exist_ok=True)
    lock = FileLock(state / "lock")
    try:
        lock.acquire(blocking=False)
    except Timeout as error:
        raise InputError(f"{out} is in use by a run in progress") from error
    try:
        yield _resumed(out, identity, finished, signer.key) or _begun(state, identity, signer)
    finally:
        lock.release()


def holds_any(out: Path, patterns: Sequence[str]) -> bool:
    return any(any(out.glob(pattern)) for pattern in patterns)


def _resumed(out: Path, identity: Mapping[str, Any], finished: Sequence[str], key: bytes) -> Signer | None:
    """The folder's own signer if it holds this very run, and None if the run may begin there."""
    manifest = out / STATE / "run.json"
    if not manifest.exists():
        return None
    stored = read_json(manifest, {"format": int})
    require(stored["format"] <= FORMAT, f"{out} was written by a newer mechmask")
    if stored["format"] < FORMAT:
        kind = "a run of an earlier mechmask, which still opens but does not resume"
        require(not holds_any(out, ["[!.]*", f"{STATE}/*/*"]), f"{out} holds {kind}; choose a new folder")
        return None
    require_shape(manifest, stored, _MANIFEST)
    signer = Signer(key, stored["salt"])
    if signer.key_id == stored["key"]:
        ours, theirs = {name: signer.sign(value) for name, value in identity.items()}, stored["identity"]
        differing = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
    elif signer.key_id and stored["key"]:
        # It may well be this very run, so even its unfinished training is kept.
        require(
            not holds_any(out, [*finished, "[!.]*", f"{STATE}/*/*"]),
            f"{out} was signed with another key, so its data cannot be checked; set {KEY_VARIABLE} to a copy of "
            f"{DEFAULT_KEY_FILE} from where it began, or choose a new folder",
        )
        return None
    else:
        differing = ["data"]  # one run's is generated, and the other's is not
    if not differing:
        return signer
    other = "command" if "command" in differing else ", ".join(differing)
    # What one command calls finished says nothing about the files of another.
    patterns = ["[!.]*"] if "command" in differing or "data" in differing else finished
    require(not holds_any(out, patterns), f"{out} holds another run, with other {other}; choose a new folder")
    console.print(f"The run that began in this folder, with other {other}, finished nothing. Starting afresh.")
    return None


def _begun(state: Path, identity: Mapping[str, Any], signer: Signer) -> Signer:
    """Drop any earlier state before the manifest changes, so that no stop can leave it under the new identity."""
    for folder in filter(Path.is_dir, list(state.iterdir())):
        shutil.rmtree(folder)
    signatures = {name: signer.sign(value) for name, value in identity.items()}
    write_json(
        state / "run.json", {"format": FORMAT, "salt": signer.salt, "key": signer.key_id, "identity": signatures}
    )
    return signer


def numbered(parent: Path, identities: Sequence[Any]) -> list[Path]:
    """A subfolder's path for each identity: the same one as before, or the next number. Names tell nothing else."""
    index = parent / STATE / "index.json"
    index.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(index.with_suffix(".lock")):
        stored = read_json(index, {"salt": str, "signatures": [str]}) if index.exists() else None
        signer = Signer(current_key(), stored["salt"]) if stored else Signer.fresh()
        wanted = [signer.sign(identity) for identity in identities]
        signatures = list(dict.fromkeys([*(stored["signatures"] if stored else []), *wanted]))
        write_json(index, {"salt": signer.salt, "signatures": signatures})
    numbers = {signature: number for number, signature in enumerate(signatures, 1)}
    return [parent / f"{numbers[signature]:04}" for signature in wanted]
