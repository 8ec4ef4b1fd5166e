"""The audit beside cleanlab. docs/audit.md gives the commands."""
