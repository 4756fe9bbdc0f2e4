"""The loop's base class, and the package's other uses of the standard library's private names."""
