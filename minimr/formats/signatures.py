"""First bytes which show that a file is not the text that it is read as."""

import codecs

from minimr.errors import JobFailed
from minimr.formats.layout import Layout
from minimr.formats.streams import open_whole

_SAMPLE = 1024
_NOT_TEXT = {
    b"\x1f\x8b\x08": "gzip data. Add .gz to its name",
    b"\xfd7zXZ\0": "xz data. Add .xz to its name",
    **{b"BZh%d1AY&SY" % level: "bzip2 data. Add .bz2 to its name" for level in range(1, 10)},
    b"\x28\xb5\x2f\xfd": "Zstandard data. Unpack it first",
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0\xa1\xb1": "an Excel workbook or another Office file. Save the sheet as CSV",
    b"PAR1\x15": "Parquet. Set `format: parquet`",
}
# UTF-32 comes first, since its mark starts with that of UTF-16.
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def check_signature(path: str, encoding: str, stated: bool) -> None:
    """`stated` is whether the job names the encoding."""
    with open_whole(path, Layout("text")) as stream:
        first = stream.read(_SAMPLE)
    for signature, what in _NOT_TEXT.items():
        if first.startswith(signature):
            raise JobFailed(f"{path} is not text but {what}.")
    if marked := next((name for mark, name in _MARKS.items() if first.startswith(mark)), None):
        if not encoding.startswith(marked):
            raise JobFailed(
                f"{path}, line 1: The file starts with the byte-order mark of {marked}, so it is not "
                f"{encoding} text. Set `encoding` to {marked}."
            )
    elif not (encoding.startswith(("utf-16", "utf-32")) or (stated and encoding == "utf-8")) and _is_wide(
        first
    ):
        raise JobFailed(
            f"{path}, line 1: The file has zero bytes between its characters, as UTF-16 has. Set "
            "`encoding` to the file's own, such as utf-16-le or utf-16-be, or to utf-8 if they are data."
        )


def _is_wide(data: bytes) -> bool:
    """Whether most characters, or in other scripts than Latin all line ends, come with a zero byte."""
    if b"\0" not in data or b"\0" * 6 in data:  # A long run is a hole, as a crash leaves in a log.
        return False
    for low, high in ((data[::2], data[1::2]), (data[1::2], data[::2])):
        beside_ends = [upper for lower, upper in zip(low, high) if lower in b"\r\n"]
        if high.count(0) > 1 and (2 * high.count(0) > len(high) or (beside_ends and not any(beside_ends))):
            return True
    return False
