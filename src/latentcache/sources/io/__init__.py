"""Readers of arrays, images, videos and JSON files, which the dataset formats share."""
