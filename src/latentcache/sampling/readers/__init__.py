"""One reader for each type of field. It says which frames can be samples, and what they read."""
