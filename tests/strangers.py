"""Makes the caches that a stranger might hand over, honest or forged."""

import json

from safetensors.numpy import load_file

import latentcache as lc
from latentcache.store.directory import CacheDir
from latentcache.store.manifest_checks import add_checksum


def received(cache, out):
    """Push a cache to a folder beside `out`, and pull it to `out`."""
    url = lc.push(cache, out.with_name(f"{out.name}-store").as_uri(), progress=False).url
    return taken(url, out)


def taken(origin, out):
    """Pull from a URL, or straight from a cache's folder, which no push has checked."""
    lc.pull(origin if isinstance(origin, str) else origin.as_uri(), out, progress=False)
    return out


def forge(cache, change):
    """Edit the JSON of a cache's newest manifest, and give it a valid checksum."""
    file = max(cache.glob("versions/*.json"))
    data = json.loads(file.read_bytes())
    del data["checksum"]
    change(data)
    file.unlink()
    file.write_bytes(add_checksum(json.dumps(data, indent=1).encode()))


def forge_table(cache, change, stream=None):
    """Edit the episode table, or a stream's index, and name the result in the manifest."""
    folder = CacheDir(cache)

    def swap(data):
        owner, key = (data["streams"][stream], "index") if stream else (data, "episodes")
        table = load_file(folder.table_path(owner[key]))
        change(table)
        owner[key] = folder.write_table(table)

    forge(cache, swap)
