from collections.abc import Iterator


def letters(line: str) -> Iterator[tuple[str, int]]:
    for letter in filter(str.isalpha, line.lower()):
        yield letter, 1
