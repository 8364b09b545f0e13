"""A store on S3 or a compatible server, through boto3 with its usual configuration."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from latentcache._util import text
from latentcache._util.plugins import import_extra
from latentcache._util.progress import Advance
from latentcache.errors import CacheError, UsageError
from latentcache.remote.stores.base import (
    CHUNK_BYTES,
    KEPT,
    THREADS,
    Store,
    Unreachable,
    manifest_name,
)
from latentcache.store.manifest import Manifest

_PART_BYTES = 32 << 20
_READ_ATTEMPTS = 4
_TAKEN = (409, 412)
"""The answers to a write that must not replace a file, if another writer was first."""


class S3Store(Store):
    def __init__(self, url: str) -> None:
        # One slash is accepted, because `Path` removes the second.
        found = re.fullmatch(r"s3:/+(\w[\w.-]*)((?:/[^/]+)*)/*", url)
        if not found or {".", ".."} & set(found[2].split("/")):
            raise UsageError(
                "That URL names no place on S3. Write s3://BUCKET/PREFIX, and give the keys and "
                "the server as for the AWS command line."
            )
        self.url = f"s3://{found[1]}{found[2]}"
        self._bucket, self._prefix = found[1], f"{found[2]}/".removeprefix("/")
        boto3 = import_extra("boto3", "s3", "A URL on S3", CacheError)
        with self._explaining():
            self._client = boto3.Session().client("s3")
        self.endpoint = self._client.meta.endpoint_url

    def _list(self) -> Iterator[tuple[str, int]]:
        pages = self._client.get_paginator("list_objects_v2")
        for page in pages.paginate(Bucket=self._bucket, Prefix=self._prefix):
            for file in page.get("Contents", ()):
                if not file["Key"].endswith("/"):  # Consoles make such a key for each folder.
                    yield file["Key"].removeprefix(self._prefix), file["Size"]

    def _chunks(self, name: str, start: int, size: int) -> Iterator[bytes]:
        from botocore.exceptions import (
            IncompleteReadError,
            ReadTimeoutError,
            ResponseStreamingError,
        )

        where, end = {"Bucket": self._bucket, "Key": self._prefix + name}, start + size
        # boto3 repeats a request that fails, but not one whose answer breaks off.
        for attempts_left in reversed(range(_READ_ATTEMPTS)):
            try:
                answer = self._client.get_object(**where, Range=f"bytes={start}-{end - 1}")
                for chunk in answer["Body"].iter_chunks(CHUNK_BYTES):
                    start += len(chunk)
                    yield chunk
                return
            except (IncompleteReadError, ReadTimeoutError, ResponseStreamingError):
                if not attempts_left:
                    raise

    def _upload(self, files: Mapping[str, Path], advance: Advance) -> None:
        from boto3.s3 import transfer

        config = transfer.TransferConfig(
            multipart_threshold=_PART_BYTES,
            multipart_chunksize=_PART_BYTES,
            max_concurrency=THREADS,
            preferred_transfer_client="classic",
        )
        progress = [transfer.ProgressCallbackInvoker(advance)]
        with transfer.create_transfer_manager(self._client, config) as manager:
            uploads = [
                manager.upload(str(path), self._bucket, self._prefix + name, subscribers=progress)
                for name, path in files.items()
            ]
            for upload in uploads:
                upload.result()

    def _publish(self, manifest: Manifest, card: str) -> bool:
        from botocore.exceptions import ClientError

        content = manifest.to_json()
        where = {"Bucket": self._bucket, "Key": self._prefix + manifest_name(manifest.version)}
        try:
            self._client.put_object(**where, Body=content, IfNoneMatch="*")
        except ClientError as error:
            if _status(error) not in _TAKEN:
                raise
        # The first writer may have been this one, if an answer was lost and boto3 asked again.
        with suppress(self._client.exceptions.NoSuchKey):
            return bool(self._client.get_object(**where)["Body"].read() == content)
        return False

    def _explain(self, error: Exception) -> CacheError:
        from botocore import exceptions

        cause, status = text.first_line(error), _status(error)
        code = getattr(error, "response", {}).get("Error", {}).get("Code") if status else None
        if code == "NoSuchBucket":
            return CacheError(
                f"There is no bucket {self._bucket} at {self.endpoint}. Create it, or correct the "
                "URL. AWS_ENDPOINT_URL chooses the server."
            )
        if status in (401, 403) or isinstance(error, exceptions.NoCredentialsError):
            return CacheError(
                f"Access to {self.url} was refused ({cause}). Set AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, to keys that may use this bucket."
            )
        if status >= 500 or isinstance(
            error, exceptions.ConnectionError | exceptions.HTTPClientError
        ):
            return Unreachable(
                f"{self.url} cannot be reached ({cause}). Check the connection and the server's "
                f"free space, and run the command again. {KEPT}"
            )
        if isinstance(error, exceptions.FlexibleChecksumError):
            return CacheError(f"A file of {self.url} fails its checksum. Run the command again.")
        return CacheError(f"Cannot use {self.url} ({cause}). Check the AWS settings. {KEPT}")


def _status(error: Exception) -> int:
    """Return the HTTP status that an exception of boto3 reports, or 0."""
    response = getattr(error, "response", None) or {}
    return int(response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))
