"""Benchmarks, which measure any peer in the same run: `python -m benchmarks.NAME` in `tests/`."""
