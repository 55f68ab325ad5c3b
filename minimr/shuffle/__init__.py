"""Key-sorted, indexed runs on disk, and reading a key range back from many of them."""
