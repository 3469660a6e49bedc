"""The `localecb` command line."""
