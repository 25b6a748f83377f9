"""Users' text files, and our words about them."""

from pathlib import Path

from charset_normalizer import from_path

from common.errors import UsageError

# Of those that can decode a file, the first is taken. The library's own ranking misreads short files, even UTF-8.
_PREFERENCE = {"utf_16": 0, "utf_8": 1, "cp1252": 2, "cp932": 3, "utf_16_le": 4, "utf_16_be": 4}


def encoding_of(path: Path) -> str:
    readings = [match for match in from_path(path, cp_isolation=[*_PREFERENCE], threshold=9) if "\0" not in str(match)]
    if not readings:
        raise UsageError(f"{path} is not text: if it is a spreadsheet, save it as CSV")
    encoding = min(readings, key=lambda match: (_PREFERENCE[match.encoding], match.chaos)).encoding
    return "utf_8_sig" if encoding == "utf_8" else encoding


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
