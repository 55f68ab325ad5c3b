"""The master, its scheduler, and the back ends that give it workers."""
