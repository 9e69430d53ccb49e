"""Benchmarks of the kernels and the end-to-end jobs, each beside its peer."""
