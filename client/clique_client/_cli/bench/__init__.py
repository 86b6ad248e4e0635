"""`clique bench`. `command` plans a sweep and launches `rank`, which checks, times and prints."""
