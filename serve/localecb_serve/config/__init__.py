"""Configuration that every process of a service receives."""
