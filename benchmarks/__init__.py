"""Benchmark suites, sweep planning, job execution and reporting."""
