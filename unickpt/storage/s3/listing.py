"""What lies under a prefix, however many pages that takes."""

from collections.abc import Iterator

from unickpt.errors import StorageError
from unickpt.storage.objects.reading import Entry
from unickpt.storage.s3.client import Answer, pages, split


def version_of(answer: Answer) -> str:
    return str(answer["ETag"]).strip('"')


def entries_under(folder: str, deep: bool) -> Iterator[tuple[str, Entry | None]]:
    prefix = f"{split(folder)[1]}/".lstrip("/")
    for page in pages("list_objects_v2", folder, (), Prefix=prefix, **({} if deep else {"Delimiter": "/"})):
        if "Name" not in page and "IsTruncated" not in page:  # botocore takes any XML for an empty listing
            raise StorageError(f"{folder}: the server's answer is no listing. Check AWS_ENDPOINT_URL and any proxy.")
        for item in page.get("Contents", ()):
            yield item["Key"][len(prefix) :], Entry(item["Size"], version_of(item), item["LastModified"].timestamp())
        for item in page.get("CommonPrefixes", ()):
            yield item["Prefix"][len(prefix) : -1], None


def sizes_under(folder: str) -> dict[str, int]:
    """Of its files at any depth. A key that only marks a folder is none."""
    found = entries_under(folder, deep=True)
    return {name: entry.size for name, entry in found if entry and name.rpartition("/")[2]}


def uploads_under(folder: str) -> Iterator[tuple[str, str]]:
    """The path and the id of each unfinished upload. A directory bucket lists them by folders only."""
    bucket, prefix = split(f"{folder}/")
    for page in pages("list_multipart_uploads", folder, ("AccessDenied", "NotImplemented"), Prefix=prefix):
        yield from ((f"s3://{bucket}/{item['Key']}", item["UploadId"]) for item in page.get("Uploads", ()))
