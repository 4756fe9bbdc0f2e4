"""The virtual clock, the rule for when it may jump, deadlock reports, and patched time."""
