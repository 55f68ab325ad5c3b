"""Ways to share blocks among nodes."""
