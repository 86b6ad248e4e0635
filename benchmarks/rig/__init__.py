"""What the benchmarks share: starting jobs, data, peers, timing and tables."""
