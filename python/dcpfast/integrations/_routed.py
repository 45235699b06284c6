"""What a stock writer or reader turns into under the patch: ours, and still of its own class."""

from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter

from dcpfast.reader import FastReader
from dcpfast.writer import FastWriter


class RoutedWriter(FastWriter, FileSystemWriter):  # type: ignore[misc]
    pass


class RoutedReader(FastReader, FileSystemReader):  # type: ignore[misc]
    pass
