"""What CI checks besides the tests. Run one as `python -m checks.<name>`."""
