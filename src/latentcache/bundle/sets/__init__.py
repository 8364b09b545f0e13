"""Exports several training runs as one comparison set."""
