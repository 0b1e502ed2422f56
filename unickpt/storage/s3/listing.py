"""What lies under a prefix, however many pages that takes."""

from collections.abc import Iterator

from unickpt.storage.objects.reading import Entry
from unickpt.storage.s3.client import Answer, pages, split


def version_of(answer: Answer) -> str:
    return str(answer["ETag"]).strip('"')


def entries_under(folder: str, deep: bool) -> Iterator[tuple[str, Entry | None]]:
    prefix = f"{split(folder)[1]}/".lstrip("/")
    for page in pages("list_objects_v2", folder, (), Prefix=prefix, **({} if deep else {"Delimiter": "/"})):
        for item in page.get("Contents", ()):
            yield item["Key"][len(prefix) :], Entry(item["Size"], version_of(item), item["LastModified"].timestamp())
        for item in page.get("CommonPrefixes", ()):
            yield item["Prefix"][len(prefix) : -1], None


def sizes_under(folder: str) -> dict[str, int]:
    """Of its files at any depth. A key that only marks a folder is none."""
    found = entries_under(folder, deep=True)
    return {name: entry.size for name, entry in found if entry and name.rpartition("/")[2]}


def uploads_under(path: str) -> Iterator[tuple[str, str]]:
    """The path and the id of each unfinished upload whose path begins so."""
    bucket, prefix = split(path)
    for page in pages("list_multipart_uploads", path, ("AccessDenied", "NotImplemented"), Prefix=prefix):
        yield from ((f"s3://{bucket}/{item['Key']}", item["UploadId"]) for item in page.get("Uploads", ()))
