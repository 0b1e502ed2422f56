"""Requests to S3, its listings, and what its refusals mean. Credentials, regions and endpoints are boto3's business."""

import base64
import hashlib
import os
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar
from urllib.parse import urlsplit

from unickpt.errors import StorageError, UsageError
from unickpt.storage.objects.reading import PAUSES, Entry
from unickpt.storage.objects.store import Denied

try:
    import boto3
    import botocore.config
    import botocore.session
    from botocore import exceptions
except ImportError as error:
    raise UsageError("s3:// needs an extra: pip install 'unickpt[s3]'") from error

Item = TypeVar("Item")
Result = TypeVar("Result")
Answer = dict[str, Any]

ABSENT = ("NoSuchKey", "404")
UNMET = ("PreconditionFailed", "412", "ConditionalRequestConflict")
UNKNOWN = ("NotImplemented", "501")
_WANTS_CHECKSUM = ("InvalidRequest", "MissingContentMD5")  # Amazon's answer under Object Lock, and MinIO's
_USES_KMS = ("get_object", "put_object", "create_multipart_upload", "upload_part", "complete_multipart_upload")
_ATTEMPTS = 10
_CONNECTIONS = 128
_AT_ONCE = 32
_RENEW = "Get new credentials."
_CAUSES = {
    "NoSuchBucket": "the bucket {bucket} does not exist at {host}. Check its name, and AWS_ENDPOINT_URL.",
    "InvalidBucketName": "{bucket} is not a name of a bucket. Check the URL.",
    "InvalidAccessKeyId": "{host} does not know the access key. Check AWS_ACCESS_KEY_ID or the profile.",
    "SignatureDoesNotMatch": "the secret key is wrong for {host}. Check AWS_SECRET_ACCESS_KEY or the profile.",
    "ExpiredToken": f"the session token has expired. {_RENEW}",
    "InvalidToken": f"the session token is not valid. {_RENEW}",
    "RequestTimeTooSkewed": "this machine's clock is too far from that of {host}. Set it.",
    "InvalidObjectState": "it is archived. Restore it from its storage class first.",
}
_clients: dict[object, Any] = {}
_wanting_checksums: set[str] = set()  # buckets
_lock = threading.Lock()


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    _clients.clear()


os.register_at_fork(after_in_child=_after_fork)


def follow_environment() -> None:
    """Drops a client that was made under other settings."""
    with _lock:
        if _settings() not in _clients:
            _clients.clear()
            _wanting_checksums.clear()


def _settings() -> object:
    return frozenset(item for item in os.environ.items() if item[0].startswith("AWS_"))


def _client() -> Any:
    with _lock:
        if not _clients:
            session = botocore.session.get_session()
            attempts = session.get_config_variable("max_attempts") or _ATTEMPTS
            # The default checksums break other servers than Amazon's. The signature covers each body instead.
            checksums = (
                os.environ.get("AWS_REQUEST_CHECKSUM_CALCULATION")
                or session.get_scoped_config().get("request_checksum_calculation")
                or "when_required"
            )
            config = botocore.config.Config(
                retries={"mode": "standard", "total_max_attempts": attempts},
                max_pool_connections=_CONNECTIONS,
                request_checksum_calculation=checksums.lower(),
                response_checksum_validation="when_required",
                s3={"payload_signing_enabled": True},
            )
            _clients[_settings()] = boto3.Session(botocore_session=session).client("s3", config=config)
        return next(iter(_clients.values()))


def split(path: str) -> tuple[str, str]:
    """The bucket and the key."""
    bucket, _, key = path.partition("://")[2].partition("/")
    return bucket, key


def get_error_code(answer: Answer) -> str:
    """Empty unless the answer is a refusal."""
    return str(answer.get("Error", {}).get("Code", ""))


def call(operation: str, path: str, tolerated: Collection[str] = (), **arguments: Any) -> Answer:
    """One request about an object. A refusal whose code is `tolerated` is returned."""
    bucket, key = split(path)
    with _explained(operation, path):
        try:
            return dict(getattr(_client(), operation)(Bucket=bucket, Key=key, **arguments))
        except exceptions.ClientError as error:
            if get_error_code(error.response) not in tolerated:
                raise
            return dict(error.response)


def upload(
    operation: str, path: str, body: bytes | bytearray, tolerated: Collection[str] = (), **arguments: Any
) -> Answer:
    """A request with a body. MD5 is slow, so only a bucket that insists on it, as under Object Lock, gets one."""
    if (bucket := split(path)[0]) not in _wanting_checksums:
        answer = call(operation, path, (*tolerated, *_WANTS_CHECKSUM), Body=body, **arguments)
        if get_error_code(answer) not in _WANTS_CHECKSUM:
            return answer
        _wanting_checksums.add(bucket)
    checksum = base64.b64encode(hashlib.md5(body, usedforsecurity=False).digest()).decode()
    return call(operation, path, tolerated, Body=body, ContentMD5=checksum, **arguments)


def list_pages(operation: str, path: str, tolerated: Collection[str] = (), **arguments: Any) -> Iterator[Answer]:
    with _explained(operation, path):
        try:
            yield from _client().get_paginator(operation).paginate(Bucket=split(path)[0], **arguments)
        except exceptions.ClientError as error:
            if get_error_code(error.response) not in tolerated:
                raise


def read_whole(path: str) -> tuple[Answer, bytes] | None:
    """One of our own small objects."""
    for pause in PAUSES:
        if get_error_code(answer := call("get_object", path, ABSENT)):
            return None
        try:
            return answer, answer["Body"].read()
        except exceptions.BotoCoreError:
            time.sleep(pause)
    raise StorageError(f"{path}: its download keeps breaking off. Check the network.")


def map_in_threads(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Many requests at once. After a failure, those that have not begun are dropped."""
    with ThreadPoolExecutor(_AT_ONCE) as threads:
        return list(threads.map(work, items))


@contextmanager
def _explained(operation: str, path: str) -> Iterator[None]:
    """Neither boto3's texts nor the server's are passed on, since they can hold keys and tokens."""
    try:
        yield
    except exceptions.ClientError as error:
        raise _refusal(operation, path, error.response) from None
    except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:
        cause = f"{_host()} cannot be reached ({type(error).__name__}). Check the network, and AWS_ENDPOINT_URL."
        raise StorageError(f"{path}: {cause}") from None
    except exceptions.ParamValidationError:
        raise UsageError(f"{path}: is not a valid name of a bucket and a key.") from None
    except exceptions.NoCredentialsError:
        raise StorageError(
            f"{path}: boto3 finds no credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
        ) from None
    except (exceptions.BotoCoreError, ValueError) as error:
        raise StorageError(
            f"{path}: boto3 cannot use its settings ({type(error).__name__}). Check the AWS_ variables and the profile."
        ) from None


def _host() -> str:
    return str(urlsplit(_client().meta.endpoint_url).netloc.rpartition("@")[2])


def _refusal(operation: str, path: str, answer: Answer) -> StorageError:
    code, status = get_error_code(answer), answer.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    if code in _CAUSES:
        return StorageError(f"{path}: {_CAUSES[code].format(bucket=split(path)[0], host=_host())}")
    request = operation.title().replace("_", "")
    if code.startswith("KMS."):
        return StorageError(f"{path}: its KMS key cannot be used ({code[:40]}). Check the key's state and its policy.")
    if status == 403:
        needs = "kms:Decrypt" if operation == "get_object" else "kms:Decrypt and kms:GenerateDataKey"
        keys = f" With SSE-KMS they also need {needs} on the key." if operation in _USES_KMS else ""
        return Denied(f"{path}: access is denied: these credentials may not {request} there. Check the policy.{keys}")
    is_passing = status == 429 or (status >= 500 and code not in UNKNOWN)
    advice = "Run the same command again later." if is_passing else "Check the server's settings."
    return StorageError(f"{path}: {_host()} answers {request} with {code[:40]} ({status}). {advice}")


def get_version(answer: Answer) -> str:
    return str(answer["ETag"]).strip('"')


def list_entries(folder: str, deep: bool) -> Iterator[tuple[str, Entry | None]]:
    prefix = f"{split(folder)[1]}/".lstrip("/")
    for page in list_pages("list_objects_v2", folder, (), Prefix=prefix, **({} if deep else {"Delimiter": "/"})):
        if "Name" not in page and "IsTruncated" not in page:  # botocore takes any XML for an empty listing
            raise StorageError(f"{folder}: the server's answer is not a listing. Check AWS_ENDPOINT_URL and any proxy.")
        for item in page.get("Contents", ()):
            yield item["Key"][len(prefix) :], Entry(item["Size"], get_version(item), item["LastModified"].timestamp())
        for item in page.get("CommonPrefixes", ()):
            yield item["Prefix"][len(prefix) : -1], None


def list_sizes(folder: str) -> dict[str, int]:
    """Of its files at any depth. A key that only marks a folder is none."""
    found = list_entries(folder, deep=True)
    return {name: entry.size for name, entry in found if entry and name.rpartition("/")[2]}


def list_uploads(folder: str) -> Iterator[tuple[str, str]]:
    """The path and the id of each unfinished upload. A directory bucket lists them by folders only."""
    bucket, prefix = split(f"{folder}/")
    for page in list_pages("list_multipart_uploads", folder, ("AccessDenied", "NotImplemented"), Prefix=prefix):
        yield from ((f"s3://{bucket}/{item['Key']}", item["UploadId"]) for item in page.get("Uploads", ()))
