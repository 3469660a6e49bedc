"""Evaluation of policies: log replay, off-policy estimates and A/B tests."""
