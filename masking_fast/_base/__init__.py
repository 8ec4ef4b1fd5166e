"""What every layer may use: checks on numbers, errors, chunks of rows, and torch's private names."""
