"""Actors, RPC, batching and scaling, independent of recommendation."""
