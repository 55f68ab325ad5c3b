"""All that is needed to parse any run of a file's records without seeing the rest of it."""

from typing import NamedTuple

from minimr.formats.options import ReadOptions

BLOCK = 64 * 1024
DELIMITERS = {"csv": ",", "tsv": "\t", "tbl": "|"}

# Encodings in which a byte below 128 is always that ASCII character, so that bytes can be cut unread.
_CUTTABLE = ("utf-8", "ascii", "iso8859-", "cp125", "cp437", "cp85", "koi8-", "mac-roman")


class Layout(NamedTuple):
    """Offsets count bytes after unpacking and, where `recoded`, after turning them into UTF-8."""

    format: str
    encoding: str = "utf-8"
    top: int = 0  # After the byte-order mark and `skip_rows`.
    start: int = 0  # Of the first record.
    delimiter: str = ""
    padded: bool = False  # Spaces around fields are not data.
    columns: tuple[str, ...] | None = None  # In the file's order. None where records have no fixed columns.
    spare: int = 0  # Empty fields that may follow the last column.
    verbatim: bool = False  # Written by minimr, so every row is a record, however blank.
    types: tuple[tuple[str, str], ...] = ()
    missing: tuple[str, ...] = ()
    spellings: tuple[tuple[str, str], ...] = ()  # By column, what its first values prove: see `spelling_of`.
    # What `decimal` and `date_order` say, for one column or for None, meaning all. The last that fits wins.
    declared: tuple[tuple[str | None, str], ...] = ()
    order: tuple[str, ...] | None = None  # The columns as records have them, if not in the file's order.
    max_record_size: int = ReadOptions().max_record_size

    @property
    def quoted(self) -> bool:
        return self.format in ("csv", "tsv")

    @property
    def recoded(self) -> bool:
        return not self.encoding.startswith(_CUTTABLE)

    @property
    def codec(self) -> str:
        """The encoding of the bytes that parsers get."""
        return "utf-8" if self.recoded else self.encoding
