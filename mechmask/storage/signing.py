"""Telling two runs apart without letting their folders confirm a guess.

Whoever holds a plain hash of a data set can try names until it matches, and a salt that lies beside the hash does
not stop that. So folders hold HMACs, under a random key that stays with the user.
"""

import hashlib
import hmac
import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from mechmask.errors import InputError, require

KEY_VARIABLE = "MECHMASK_KEY_FILE"
"""The environment variable that names another place for the key."""
DEFAULT_KEY_FILE = "~/.config/mechmask/key"
NO_KEY = b""
"""For generated data, which is not secret. Such a run resumes on any machine."""
_KEY_CHARACTERS = 64
"""256 random bits, in hexadecimal."""

_key_in_use: ContextVar[bytes | None] = ContextVar("key", default=None)


def digest(value: Any) -> str:
    """A plain hash. It may be part of what is signed, and must never be stored itself."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


@dataclass(frozen=True, repr=False)
class Signer:
    key: bytes
    salt: str
    """Each folder has its own, so that two folders do not show that they hold the same data."""

    @classmethod
    def fresh(cls) -> "Signer":
        return cls(current_key(), secrets.token_hex(16))

    def sign(self, value: Any) -> str:
        return hmac.new(self.key, (self.salt + digest(value)).encode(), "sha256").hexdigest()

    @property
    def key_id(self) -> str:
        """Shows whether a folder was signed with this key. Empty for `NO_KEY`."""
        return self.sign("key") if self.key else ""


@contextmanager
def signing_with(key: bytes) -> Iterator[None]:
    token = _key_in_use.set(key)
    try:
        yield
    finally:
        _key_in_use.reset(token)


def current_key() -> bytes:
    """The key of an enclosing `signing_with`, or else the user's own, which is made on first use."""
    if (key := _key_in_use.get()) is not None:
        return key
    path = Path(os.environ.get(KEY_VARIABLE) or DEFAULT_KEY_FILE).expanduser()
    try:
        if not path.exists():
            _create_key(path)
        key = path.read_bytes().strip()
    except OSError as error:
        raise InputError(f"cannot keep a key in {path} ({error.strerror}); set {KEY_VARIABLE} to a file") from error
    require(len(key) >= _KEY_CHARACTERS, f"{path} is damaged: a key has {_KEY_CHARACTERS} characters or more")
    return key


def _create_key(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with NamedTemporaryFile("w", dir=path.parent) as draft:  # only its owner can read a temporary file
        draft.write(secrets.token_hex(_KEY_CHARACTERS // 2))
        draft.flush()
        os.fsync(draft.fileno())
        with suppress(FileExistsError):  # another process came first, and its key stands
            os.link(draft.name, path)
