"""Moves caches to and from the Hugging Face Hub, S3 and shared folders."""
