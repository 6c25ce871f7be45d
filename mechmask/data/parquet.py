"""Parquet files, measured before they are unpacked: a few hundred bytes can stand for gigabytes."""

from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

from mechmask.errors import InputError, first_line, require

_VALUE_BYTES = 50  # the least that a value takes as a Python object in a row
_BATCH_ROWS = 65_536


def read_parquet(path: Path, most_bytes: int) -> list[dict[str, Any]]:
    try:
        fits = _fits(path, most_bytes)
        require(fits, f"{path} unpacks to more than the limit of {most_bytes // 10**6} MB")
        return list(parquet.read_table(path).to_pylist())
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path}: not a readable Parquet file ({first_line(error)})") from error


def _fits(path: Path, most_bytes: int) -> bool:
    metadata = parquet.read_metadata(path)
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    chunks = [(group.column(i), metadata.schema.column(i)) for group in groups for i in range(group.num_columns)]
    stated = sum(max(c.total_uncompressed_size, c.num_values * (_VALUE_BYTES + column.length)) for c, column in chunks)
    if stated > most_bytes:
        return False
    # Text may be stored once for many rows: in a dictionary, which is read as one, or as the prefix that rows share.
    by_prefix = [chunk for chunk, _ in chunks if any(encoding.startswith("DELTA") for encoding in chunk.encodings)]
    texts = {chunk.path_in_schema for chunk, _ in chunks if chunk.physical_type == "BYTE_ARRAY"}
    in_dictionary = texts - {chunk.path_in_schema for chunk in by_prefix}
    widest = max((chunk.total_uncompressed_size for chunk in by_prefix), default=1)
    rows, size = max(1, min(_BATCH_ROWS, most_bytes // 4 // widest)), 0
    for batch in parquet.ParquetFile(path, read_dictionary=sorted(in_dictionary)).iter_batches(rows):
        size += sum(map(_unpacked_bytes, batch.columns))
        if size > most_bytes:
            return False
    return True


def _unpacked_bytes(array: Any) -> int:
    if pa.types.is_dictionary(array.type):
        return int(pc.binary_length(array.dictionary).take(array.indices).sum().as_py() or 0)
    if pa.types.is_struct(array.type):
        return sum(map(_unpacked_bytes, array.flatten()))
    return _unpacked_bytes(array.values) if hasattr(array, "values") else int(array.nbytes)
