"""Backbones. A file that sets `BACKBONE` is available under the file's name."""
