"""SAM masks and their embeddings, and the cache of both."""
