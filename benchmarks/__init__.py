"""Speed and memory against the peers. `python -m benchmarks --help` says how to run them."""
