"""The executor, the default pools, and serialized calls."""
