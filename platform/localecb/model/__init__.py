"""A model's catalogue, learned state and serialization."""
