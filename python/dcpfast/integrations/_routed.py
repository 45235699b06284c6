"""What a stock writer or reader turns into under the patch: ours, and still of its own class."""

from typing import Any

from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import Metadata

from ..reader import FastReader
from ..writer import FastWriter


class RoutedWriter(FastWriter, FileSystemWriter):  # type: ignore[misc]
    pass


class RoutedReader(FastReader, FileSystemReader):  # type: ignore[misc]
    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        super().set_up_storage_reader(metadata, is_coordinator, *args, **kwargs)
        # Code written for the stock reader looks here for where an item is.
        self.storage_data = metadata.storage_data
