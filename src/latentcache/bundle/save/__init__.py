"""Writes a trained policy into a bundle."""
