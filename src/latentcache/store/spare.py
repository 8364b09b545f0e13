"""The spare, which is one file with a second copy of the newest version's manifest and tables.

Damaged rows can be encoded again, but only the manifest records the encoders' recipes, and only the
tables say which rows belong to which episode. `verify --repair` restores both from the spare, and
needs no dataset for that.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from latentcache._util.hashing import Hasher
from latentcache.store import tensorfile
from latentcache.store.tensorfile import TensorFile


@dataclass
class Spare:
    """The bytes of a manifest, and those of its tables by their digests."""

    manifest: bytes = b""
    tables: dict[str, bytes] = field(default_factory=dict)

    def serialize(self) -> bytes:
        """Return a safetensors file in which each copy is a tensor named after its digest."""
        copies = {f"manifest/{Hasher(self.manifest).hexdigest()}": self.manifest}
        copies |= {f"tables/{digest}": self.tables[digest] for digest in sorted(self.tables)}
        return tensorfile.serialize({n: np.frombuffer(c, np.uint8) for n, c in copies.items()})

    @classmethod
    def read(cls, path: Path) -> "Spare":
        """Return those copies in a file that are intact. A missing file has none."""
        spare = cls()
        with suppress(FileNotFoundError, ValueError):
            file = TensorFile(path, whole=False)
            for name in file.specs:
                (kind, _, digest), content = name.partition("/"), file.read(name).tobytes()
                if Hasher(content).hexdigest() != digest:
                    continue
                if kind == "manifest":
                    spare.manifest = content
                else:
                    spare.tables[digest] = content
        return spare
