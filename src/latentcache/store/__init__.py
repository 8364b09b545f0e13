"""The cache on disk: shards, tables, manifests and mapped reads. See docs/format.md."""
