"""The speed of the trainer. Each module but `turns` is a command, and docs/trainer-speed.md holds its figures."""
