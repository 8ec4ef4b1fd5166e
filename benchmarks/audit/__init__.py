"""The audit beside cleanlab. docs/accuracy.md gives the commands."""
