"""Ray jobs and the `localecb` command."""
