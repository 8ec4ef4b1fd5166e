"""The trainer: one loop, and one file per method around it."""
