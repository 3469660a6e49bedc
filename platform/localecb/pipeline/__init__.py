"""The ranking, learning and training stages that run on a model."""
