"""Scans a source, and compares what it holds now with what a cache was made from."""
