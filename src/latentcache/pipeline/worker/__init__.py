"""The worker, which holds an encoder and turns tasks into rows on disk."""
