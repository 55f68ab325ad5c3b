"""Numbers and users' text, as every report words them."""

from minimr.terminal import inert


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms" if seconds >= 0.00095 else "under 1 ms"
    if seconds < 99.5:
        return f"{seconds:.2f} s" if seconds < 9.995 else f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def percent(part: float, whole: float = 1) -> str:
    share = min(part / whole, 1) if whole > 0 else 0
    return f"{share:.1%}" if 0 < share < 0.0095 else f"{share:.0%}"


def times(ratio: float) -> str:
    return f"{ratio:.{2 if ratio < 1.495 else 1 if ratio < 20 else 0}f}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def number(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:,.10g}"


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def uncapital(text: str) -> str:
    return text[:1].lower() + text[1:]


def clipped(text: str, most: int = 40) -> str:
    """Users' text for one line. The middle goes first, since paths and keys differ at their ends."""
    text = inert(text).replace("\n", "\\n").replace("\t", "\\t")
    half = (most - 1) // 2
    return text if len(text) <= most else f"{text[:half]}…{text[-half:]}"
