"""What a job is, and reading one from a file."""
