"""Reports, drawn from the run record alone."""
