"""The figures of docs/speed.md. Each module but `turns` is a command."""
