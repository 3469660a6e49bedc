"""The alternatives that the serving benchmarks compare with. None of them logs or learns."""
