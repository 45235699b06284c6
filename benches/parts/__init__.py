"""The parts of the benchmark. Each has `rows(options)`, which yields rows as it measures them."""
