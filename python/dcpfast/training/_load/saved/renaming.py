"""The `rename=` of a load."""

from collections.abc import Callable, Mapping

from dcpfast import _native
from dcpfast.errors import CheckpointError
from dcpfast.training._state import schema

Rename = Mapping[str, str] | Callable[[str], str] | None


def apply(rename: Rename, source: _native.Source) -> None:
    if callable(rename):
        keys = (key for key in source.keys() if not key.startswith(f"{schema.OWN}."))  # noqa: SIM118
        new_keys = {key: rename(key) for key in keys}
        for key, new in new_keys.items():
            if not isinstance(new, str):
                raise CheckpointError(
                    f"rename returned {new!r:.80} for {key!r}. It must return a name for every "
                    "key; to leave one out, use allow_unexpected=",
                    key=key,
                )
        source.rename_keys(new_keys)
    elif isinstance(rename, Mapping) and all(
        isinstance(s, str) for it in rename.items() for s in it
    ):
        source.rename_prefixes([*rename.items()])
    elif rename is not None:
        raise CheckpointError(
            f"rename must be a dict of prefixes, such as {{'bert.': ''}}, or a function, "
            f"not {rename!r:.80}"
        )
