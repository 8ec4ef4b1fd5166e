"""The figures of docs/trainer-speed.md. Each module but `turns` is a command."""
