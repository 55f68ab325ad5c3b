"""What a job's keys say about how to read a file, and the layout that follows from them and the file."""

from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

from minimr.data.schema import ColumnType

if TYPE_CHECKING:
    from minimr.config.spec import Parsing

MAX_RECORD_SIZE = 64_000_000  # Unless the setting says otherwise.
BLOCK = 64 * 1024

# Encodings in which a byte below 128 is always that ASCII character, so that bytes can be cut unread.
_CUTTABLE = ("utf-8", "ascii", "iso8859-", "cp125", "cp437", "cp85", "koi8-", "mac-roman")


class ReadOptions(SimpleNamespace):
    """The keys of `config.typed.ParsingKeys` and the setting `max_record_size`, as attributes.

    Workers get this in place of the checked `Parsing`, which would cost each of them the import of msgspec.
    """

    @classmethod
    def of(cls, source: "Parsing | None" = None, max_record_size: int | None = None) -> "ReadOptions":
        from minimr.config.spec import Parsing

        source = source or Parsing()
        keys = {key: getattr(source, key) for key in Parsing.__struct_fields__}
        keys["missing"] = (source.missing,) if isinstance(source.missing, str) else source.missing
        return cls(**keys, max_record_size=max_record_size or MAX_RECORD_SIZE)

    def replace(self, **changes: Any) -> "ReadOptions":
        return ReadOptions(**vars(self) | changes)


class Layout(NamedTuple):
    """All that a reader must know of a file, so that any part of it reads the same in any worker.

    Offsets count bytes after unpacking and, where `recoded`, after turning them into UTF-8.
    """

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
    notations: tuple[tuple[str, str], ...] = ()  # By column, what its first values prove: see `notation_of`.
    # What `decimal` and `date_order` say, for one column or for None, meaning all. The last that fits wins.
    declared: tuple[tuple[str | None, str], ...] = ()
    order: tuple[str, ...] | None = None  # The columns as records have them, if not in the file's order.
    max_record_size: int = MAX_RECORD_SIZE
    quote: str = ""
    quote_stated: bool = False
    escape: str = ""
    errors: str = "strict"
    header: tuple[str, ...] = ()  # As the file spells it, so that a repetition of it can be passed over.
    titles: int = 0  # Lines that were passed over above the header.
    # If the format has a division of its own, such as row groups: the stored bytes and the blocks of each.
    groups: tuple[tuple[int, int], ...] | None = None
    schema: tuple[ColumnType, ...] = ()  # Of each column, if the file says.
    folder_types: tuple[tuple[str, str], ...] = ()  # Of the key=value folders above it, if its manifest says.
    arrow: bool = False  # Whether the job uses Arrow, whose columns its parser may then give.
    wanted: tuple[str, ...] | None = None  # Where records have no fixed columns: others may be left out.

    @property
    def block(self) -> int:
        """The bytes of lines that are parsed at once. A call into Arrow takes many rows to repay."""
        return 8 * BLOCK if self.arrow else BLOCK

    @property
    def recoded(self) -> bool:
        return not self.encoding.startswith(_CUTTABLE)

    @property
    def codec(self) -> str:
        """The encoding of the bytes that parsers get."""
        return "utf-8" if self.recoded else self.encoding

    def decode(self, data: bytes) -> str:
        return data.decode(self.codec, self.errors)
