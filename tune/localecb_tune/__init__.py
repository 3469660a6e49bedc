"""Ray Tune sweeps over a scenario's settings."""
