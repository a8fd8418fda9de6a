"""Telling a URL from a path, and keeping its credentials out of whatever is shown or stored."""

import re

_START = r"(?:(?<=://)|(?<=http:/)|(?<=https:/))"  # a URL that was taken for a path has lost a slash


def is_url(location: str) -> bool:
    return "://" in location


def without_secrets(uri: str) -> str:
    """`uri`, or text that quotes one, less any user name, password and query."""
    return re.sub(rf"{_START}(?:[^/:@]*:(?!\d+/)\S*|[^/\s]*)@|\?\S+", "", uri) if re.search(_START, uri) else uri
