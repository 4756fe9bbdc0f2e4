"""Diagnostics: pending work, statistics, stall reports, traces, metrics and the inspector."""
