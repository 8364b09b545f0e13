"""Connects a cache with the trainers of other libraries, none of which is a dependency."""
