"""Paths, URIs and atomic writes, on a local disk or in an object store."""
