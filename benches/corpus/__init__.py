"""The maker of the benchmarks' input."""
