"""Speed and memory beside other event loops. docs/performance.md gives the method."""
