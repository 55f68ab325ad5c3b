"""Telling from a file's first bytes that it is not the text that a job takes it for."""

import codecs
import re
from functools import cache

from minimr.errors import JobFailed
from minimr.io.fs.storage import File
from minimr.io.read.layout import Layout
from minimr.io.read.streams import open_whole

_CONVERT = "Convert it to Parquet or CSV, or set `format: file` to get its bytes"
_UNPACK = "Unpack it first"
_WHOLE = "Set `format: file` to get each file's bytes"
# A pattern for a file's start, what the file then is, and what to do about it.
_SIGNATURES = (
    (rb"\x1f\x8b\x08", "gzip data", "Add .gz to its name"),
    (rb"\xfd7zXZ\0", "xz data", "Add .xz to its name"),
    (rb"BZh[1-9]1AY&SY", "bzip2 data", "Add .bz2 to its name"),
    (rb"\x28\xb5\x2f\xfd", "Zstandard data", "Add .zst to its name"),
    (rb"(?=.{0,256}\0).{257}ustar[\0 ]", "a tar archive", "Add .tar to its name"),
    (rb"PK\x03\x04", "a zip archive or an Excel workbook", "Add .zip to its name, or save the sheet as CSV"),
    (rb"\xd0\xcf\x11\xe0\xa1\xb1", "an Excel workbook or another Office file", "Save the sheet as CSV"),
    (rb"PAR1\x15", "Parquet", "Set `format: parquet`"),
    (rb"\x04\x22\x4d\x18", "lz4 data", _UNPACK),
    (rb"\xff\x06\0\0sNaPpY", "Snappy data", _UNPACK),
    (rb"7z\xbc\xaf|Rar!\x1a", "a 7z or RAR archive", _UNPACK),
    (rb"Obj\x01", "an Avro file", _CONVERT),
    (rb"ORC[\n\x11-\x1f]?.?[\0-\x08]", "an ORC file", _CONVERT),
    (rb"ARROW1\0|\xff{4}..\0\0", "an Arrow file", _CONVERT),
    (rb"SQLite format 3\0", "an SQLite database", _CONVERT),
    (rb"\x89HDF\r\n", "an HDF5 file", _CONVERT),
    (rb"\x93NUMPY", "a numpy array", _CONVERT),
    (rb"\x80[\x04\x05]\x95", "a pickle", _CONVERT),
    (rb"\xff\xd8\xff", "a JPEG image", _WHOLE),
    (rb"\x89PNG\r\n", "a PNG image", _WHOLE),
    (rb"%PDF-\d\.\d", "a PDF document", _WHOLE),
)
# Tabs, line ends and the like aside, text has few different control characters, such as Hive's delimiters.
_NOT_CONTROLS = bytes((*range(7, 14), *range(27, 256)))
_FEWEST_CONTROLS = 4
# UTF-32 comes first, since its mark starts with that of UTF-16.
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def first_bytes(file: File, layout: Layout, stated: bool) -> bytes:
    """Refuses a file that would be read as garbage. `stated` is whether the job names the encoding."""
    with open_whole(file) as stream:
        first = stream.read(1024)
    if layout.verbatim:
        return first
    path, encoding = file.path, layout.encoding
    is_vouched = stated and encoding == "utf-8"  # The job says that odd bytes are data.
    if known := _any_signature().match(first):
        _, what, advice = _SIGNATURES[(known.lastindex or 0) - 1]
        raise JobFailed(f"{path} is not text but {what}. {advice}.")
    if marked := next((name for mark, name in _MARKS.items() if first.startswith(mark)), None):
        if not encoding.startswith(marked):
            raise JobFailed(
                f"{path}, line 1: The file starts with the byte-order mark of {marked}, so it is not "
                f"{encoding} text. Set `encoding` to {marked}."
            )
    elif not (encoding.startswith(("utf-16", "utf-32")) or is_vouched) and _is_wide(first):
        raise JobFailed(
            f"{path}, line 1: The file has zero bytes between its characters, as UTF-16 has. Set "
            "`encoding` to the file's own, such as utf-16-le or utf-16-be, or to utf-8 if they are data."
        )
    elif not (layout.recoded or is_vouched) and _is_binary(first):
        raise JobFailed(
            f"{path} is not text: it starts with binary data. {_WHOLE}. If it is damaged text, set "
            "`encoding: utf-8` and `errors: replace`."
        )
    return first


@cache
def _any_signature() -> re.Pattern[bytes]:
    return re.compile(b"|".join(b"(%s)" % pattern for pattern, _, _ in _SIGNATURES), re.DOTALL)


def _is_binary(data: bytes) -> bool:
    """Whether it has several different control characters, and is not UTF-8 either."""
    controls = set(data.translate(None, _NOT_CONTROLS))
    return len(controls) >= _FEWEST_CONTROLS and "\ufffd" in data.decode(errors="replace")[:-1]


def _is_wide(data: bytes) -> bool:
    """Whether most characters, or in other scripts than Latin all line ends, come with a zero byte."""
    if b"\0" not in data or b"\0" * 6 in data:  # A long run is a hole, as a crash leaves in a log.
        return False
    for low, high in ((data[::2], data[1::2]), (data[1::2], data[::2])):
        beside_ends = [upper for lower, upper in zip(low, high) if lower in b"\r\n"]
        if high.count(0) > 1 and (2 * high.count(0) > len(high) or (beside_ends and not any(beside_ends))):
            return True
    return False
