"""The names in a released pickle of what `dcp.save` returned, which a saved state may hold."""

from dcpfast.plugin.lazy import Columns, LazyTensor, StorageTable

__all__ = ["Columns", "LazyTensor", "StorageTable"]
