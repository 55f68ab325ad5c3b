"""The two sides of a join, and what each kind of join makes of them."""

LEFT, RIGHT = 0, 1
# By kind of join: whether the left side's, and the right side's, unmatched rows are in the output.
KEEPS_UNMATCHED = {
    "inner": (False, False),
    "cross": (False, False),
    "left": (True, False),
    "right": (False, True),
    "full": (True, True),
    "semi": (False, False),
    "anti": (True, False),
}
FILTERS = ("semi", "anti")


def rows_out(how: str, left: int, right: int) -> int:
    """The rows that a key yields, given its rows on each side."""
    if how in FILTERS:
        return left if bool(right) == (how == "semi") else 0
    keeps_left, keeps_right = KEEPS_UNMATCHED[how]
    return max(left, keeps_right) * max(right, keeps_left)
