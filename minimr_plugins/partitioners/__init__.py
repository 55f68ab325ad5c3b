"""Ways to share keys among reducers."""
