"""A step's output: checked, written in a locked staging folder beside it, and published by a rename."""
