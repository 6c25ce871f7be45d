"""The options that several commands share."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from mechmask.data.options import Protection, Reading
from mechmask.errors import InputError
from mechmask.storage.loading import Loading
from mechmask.training.recipe import DEFAULT_MODEL
lazy from mechmask.runs.redaction import Redaction


@dataclass(frozen=True, kw_only=True)
class OnData:
    loading: Loading = field(default_factory=Loading)
    protection: Protection = field(default_factory=Protection)
    reading: Reading = field(default_factory=Reading)

    @contextmanager
    def hiding_terms(self, reveal: bool = False) -> Iterator[None]:
        """Hide the listed terms in any one-line error, such as one that names a file called after a person."""
        try:
            yield
        except InputError, OSError:
            with Redaction.of_options(self.protection, self.reading, reveal=reveal).in_errors():
                raise


@dataclass(frozen=True, kw_only=True)
class WithModel(OnData):
    model: str = DEFAULT_MODEL
    """A Hub name or a folder."""
