"""Writes files safely, takes their digests, and keeps the cache's folder."""
