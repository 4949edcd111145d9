"""Federated domain generalization."""
