"""A field bound to a cache: which frames can serve it, and which rows it takes."""
