"""Stored model versions: the MLflow registry, loading, retention, erasure and home migration."""
