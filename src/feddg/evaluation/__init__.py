"""Metrics, records, prediction and figures."""
