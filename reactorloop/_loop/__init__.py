"""The loop, the functions that run it, signal handling, and its pending work."""
