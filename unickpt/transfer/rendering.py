"""Small planned files, as bytes."""

from zlib_ng import zlib_ng

from unickpt.containers.output_file import OutputFile
from unickpt.transfer.reader import ViewReader


def render(file: OutputFile) -> bytes:
    data, crcs = bytearray(file.size), []
    with ViewReader() as reader:
        for offset, source in file.sources:
            data[offset : offset + source.size] = contents = b"".join(map(bytes, reader.fetch(source)))
            crcs.append(zlib_ng.crc32(contents))
        reader.check()
    for offset, part in file.frame(crcs):
        data[offset : offset + len(part)] = part
    return bytes(data)
