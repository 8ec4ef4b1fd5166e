"""`python -m masking_fast` is the `masking-fast` command."""

from masking_fast.cli import app

if __name__ == "__main__":
    app(prog_name="masking-fast")
