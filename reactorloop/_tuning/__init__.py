"""Tuning: the optimisations that change the whole process or patch another library.

`switch` turns the options on and off, and each option has a module of its own name.
"""
