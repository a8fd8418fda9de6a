"""Masks, depth maps and the like, which lie beside a photo or in a folder beside the photos'."""

import os
import re
from functools import lru_cache

from .images import is_image_name
from .vocabulary import COMPANION, names_companions

_PHOTOS = re.compile(r"(jpeg|png|raw)?[ _-]?(images?|imgs?|photos|pictures|rgb|originals?)", re.IGNORECASE)
_JPEG = (".jpg", ".jpeg")
_PHOTO_ENDINGS = ("", "_image", "_img", "_rgb", "_color", "_colour")
_TWINNED = 0.9  # the share of a folder's files that must each have a photo


def _stems(folder: str) -> dict[str, str]:
    """Return the suffix of each image in a folder, by its stem."""
    try:
        return dict(os.path.splitext(name.casefold()) for name in os.listdir(folder) if is_image_name(name))
    except OSError:
        return {}


class Companions:
    """Tells them among the files under `root`, which are asked for folder by folder."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._stems, self._is_their_folder = lru_cache(16)(_stems), lru_cache(16)(self._mirrors_photos)

    def _twins(self, own: dict[str, str], folder: str, any_format: bool) -> int:
        """Count the files that have a photo of their name in `folder`, which must be a JPEG beside a PNG by default."""
        photos = self._stems(folder)
        pairs = ((photos.get(stem) or photos.get(COMPANION.sub("", stem)), suffix) for stem, suffix in own.items())
        return sum(bool(twin) if any_format else twin in _JPEG and suffix == ".png" for twin, suffix in pairs)

    def _mirrors_photos(self, folder: tuple[str, ...]) -> bool:
        """A class may be called `masks` too. So its files' twins must be in a folder such as `images`, or be JPEGs."""
        for depth in (depth for depth, name in enumerate(folder) if names_companions(name)):
            own, above = self._stems(os.path.join(self._root, *folder)), os.path.join(self._root, *folder[:depth])
            below = [name for name in folder[depth + 1 :] if not names_companions(name)]
            bare = COMPANION.fullmatch(f"_{folder[depth]}")
            for other in {"", *(entry.name for entry in os.scandir(above) if entry.is_dir())} - {folder[depth]}:
                named_after = other == COMPANION.sub("", folder[depth]) and not {*own.values()} & {*_JPEG}
                plain = bool(_PHOTOS.fullmatch(other) or named_after if other else depth)
                twins = self._twins(own, os.path.join(above, other, *below), plain)
                if twins >= _TWINNED * len(own) and not names_companions(other) and (plain or bare):
                    return True
        return False

    def __call__(self, parts: tuple[str, ...]) -> bool:
        stem, suffix = os.path.splitext(parts[-1].casefold())
        photos = [COMPANION.sub("", stem)]
        if suffix not in _JPEG and names_companions(stem):  # The word may stand anywhere in the name of a mask.
            cuts = [match.start() for match in re.finditer("[._ -]", stem)]
            photos += [stem[:cut] for cut in cuts if names_companions(stem[cut:])]
            photos += [stem[cut + 1 :] for cut in cuts[:1] if names_companions(stem[:cut])]
        if photos != [stem]:
            stems = self._stems(os.path.join(self._root, *parts[:-1]))
            if any(photo != stem and photo + ending in stems for photo in photos for ending in _PHOTO_ENDINGS):
                return True
        return self._is_their_folder(parts[:-1])
