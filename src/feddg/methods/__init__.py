"""One file per idea. A file that sets `METHOD` is available under the file's name."""
