"""Frozen foundation encoders, and the cache of their features."""
