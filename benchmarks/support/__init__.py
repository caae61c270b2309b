"""What the benchmarks share: data with a known truth, peers, measures, timing and printing."""
