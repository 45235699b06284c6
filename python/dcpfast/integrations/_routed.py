"""The classes that the patch gives to stock writers and readers. Each extends ours and stock's."""

from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter

from dcpfast.plugin.reader import FastReader
from dcpfast.plugin.writer import FastWriter


class RoutedWriter(FastWriter, FileSystemWriter):  # type: ignore[misc]
    pass


class RoutedReader(FastReader, FileSystemReader):
    pass
