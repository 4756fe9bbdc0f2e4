"""The Windows-specific parts of the loop and of `fs`. Only Windows imports this package."""
