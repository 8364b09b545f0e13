"""Reads and writes the files of a cache. docs/format.md specifies them.

To read, `directory.CacheDir` loads a version's `manifest.Manifest`, and `snapshot.Snapshot` uses it
to find each key's rows in the memory-mapped shards. `checks.BlockChecks` checks each block before
its first use.

To write, `parts.PartWriter` saves finished blocks as parts, `parts.BlockCatalog` packs the parts
into shards, and `CacheDir.publish` writes the next manifest. Every file is written through
`atomic`, so a reader never sees half of one.
"""
