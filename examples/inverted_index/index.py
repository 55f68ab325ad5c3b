import os
import re
from collections.abc import Iterator, Sequence

import minimr


def postings(line: str) -> Iterator[tuple[str, set[str]]]:
    file = os.path.basename(minimr.current_file() or "")
    for word in re.findall(r"\w+", line.lower()):
        yield word, {file}


def union(word: str, files: Sequence[set[str]]) -> set[str]:
    return set().union(*files)


def entry(word: str, files: Sequence[set[str]]) -> Iterator[tuple[str, str]]:
    yield word, " ".join(sorted(union(word, files)))
