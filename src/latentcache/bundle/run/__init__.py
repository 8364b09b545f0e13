"""Loads a bundle, checks it against its recording, and runs it on a robot."""
