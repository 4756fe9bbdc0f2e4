"""Runs other projects' tests on reactorloop and on asyncio's loop, and compares the outcomes."""
