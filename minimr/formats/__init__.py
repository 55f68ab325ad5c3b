"""Files in and out: finding them, splitting them, reading and writing records."""
