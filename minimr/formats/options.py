"""What a job says about how to read a source."""

from collections.abc import Mapping
from typing import NamedTuple


class ReadOptions(NamedTuple):
    format: str | None = None
    columns: tuple[str, ...] | None = None
    types: Mapping[str, str] | None = None
    missing: tuple[str, ...] = ()
    delimiter: str | None = None
    encoding: str | None = None
    skip_rows: int = 0
    max_record_size: int = 64_000_000
    header: bool | None = None
    decimal: str | Mapping[str, str] | None = None
    date_order: str | Mapping[str, str] | None = None
