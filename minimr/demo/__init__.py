"""The demo: one skewed join under each partitioner."""
