"""Writes the dataset card of a cache on the Hub."""

from latentcache._util import text
from latentcache.encoders.spec import describe_encoder
from latentcache.remote.contents import Contents
from latentcache.store.shards import row_bytes

IS_GENERATED = (
    b"<!-- `latentcache push` rewrites this card. Delete this line to keep your edits. -->"
)
_CARD = """\
---
tags:
- latentcache
- robotics
viewer: false
---
{notice}

# Cached latents

This repository holds the output of frozen encoders for {amount}, as a latentcache cache. Its files
are JSON and safetensors, and each block of rows has a checksum.

- **Source:** {source}, in the format {format}{rate}. The source's licence and the encoders'
  licences may apply to these rows.
{encoders}

| Key | One row | Rows | Size of its stream |
|---|---|--:|--:|
{keys}

## Loading

```python
import latentcache as lc

cache = lc.open({url!r})
rows = cache.read({key!r}, episode={episode})
```

A stream is downloaded when it is first read. `latentcache pull` makes a local copy of all the rows,
or of some streams and episodes. With your own copy of the source and the encoder,
`latentcache verify --reencode` then checks that they give these rows.
"""


def write_card(contents: Contents, url: str) -> str:
    """Return the card's Markdown. `contents` has been scrubbed."""
    manifest, source = contents.manifest, contents.manifest.source
    amount = text.count(len(contents.episodes), manifest.unit)
    if manifest.unit == "episode":
        amount += f" with {text.count(sum(e.length for e in contents.episodes), 'frame')}"
    lines, keys = [], []
    for name, stream in sorted(manifest.streams.items(), key=lambda item: not item[1].encoder):
        rows = sum(placed.block.rows for placed in contents.blocks[name].values())
        size = text.size(rows * row_bytes(stream.tensors))
        for key, tensor in stream.keys(name).items():
            keys.append(key)
            lines.append(f"| {_code(key)} | {_code(stream.tensors[tensor])} | {rows:,} | {size} |")
    return _CARD.format(
        notice=IS_GENERATED.decode(),
        amount=amount,
        source=_code(manifest.about("hub") or source["path"].rpartition("/")[2]),
        format=_code(source["format"]),
        rate=f", at {source['fps']:g} frames a second" if source["fps"] else "",
        encoders="\n".join(
            f"- **Encoder {_code(name)}:** {_code(describe_encoder(entry.hint))}, with the recipe "
            f"{_code(text.recipe(entry.recipe))}."
            for name, entry in manifest.encoders.items()
        ),
        keys="\n".join(lines),
        url=url,
        key=next(iter(keys), ""),
        episode=contents.episodes[0].number,
    )


def _code(value: object) -> str:
    """Write a value as a code span, which nothing in the value can end, not even in a table."""
    return "`{}`".format(
        text.one_line(str(value)).replace("`", r"\x60").replace("|", r"\x7c") or " "
    )
