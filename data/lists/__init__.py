"""Packaged class lists, trees and counts. CREDITS.txt says where each is from."""

from pathlib import Path

from ...errors import TaxoscopeError, some

LISTS = Path(__file__).parent


def packaged(name: str, pattern: str) -> Path:
    """The file `name`, or else the packaged one whose file name is `pattern` with `name` in its braces."""
    before, after = pattern.split("{}")
    files = {path.name.removeprefix(before).removesuffix(after): path for path in LISTS.glob(pattern.format("[a-z]*"))}
    if Path(name).is_file() or (Path(name).exists() and name not in files):
        return Path(name)
    if name not in files:
        raise TaxoscopeError(
            f"{name} does not exist. Check the path. Those that Taxoscope has are {some(sorted(files), 10)}."
        )
    return files[name]
