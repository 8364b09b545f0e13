"""The commands that check a cache, repair it and free its disk space."""
