"""Replay of a log under the papers' protocols."""
