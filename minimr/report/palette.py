"""The colours of the page and the picture."""

# Each is for a light and for a dark background.
THEME = {
    "paper": ("#ffffff", "#171b21"),
    "desk": ("#f5f6f8", "#0e1116"),
    "ink": ("#1c2430", "#e4e8ee"),
    "soft": ("#5b6675", "#9aa5b4"),
    "rule": ("#e3e7ec", "#2a313b"),
    "bar": ("#aab5c4", "#566274"),
    "alarm": ("#bf3a24", "#ff9078"),
    "wash": ("#fdf0ec", "#35221f"),
    "calm": ("#2b7a5b", "#6cc7a0"),
}

# Blues before the shuffle and greens after it, all legible on either background.
PHASES = {
    "scan": "#b4c9e2",
    "read": "#b4c9e2",
    "map": "#7ea9dc",
    "combine": "#62bcc9",
    "sort": "#4b7bb8",
    "plan": "#b0a3dc",
    "route": "#8574c4",
    "shuffle": "#e6bb62",
    "reduce": "#3f9b78",
    "join": "#3f9b78",
    "write": "#97cfb0",
    "spill": "#e0853f",
    "merge": "#b56a38",
}
OTHER_PHASE = "#98a2b0"


def variables(dark: bool) -> str:
    return "".join(f"--{name}:{colours[dark]};" for name, colours in THEME.items())
