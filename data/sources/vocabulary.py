"""Names that people and other tools give to folders and labels which are not classes."""

import re

SPLIT_NAMES = {"train": "train", "training": "train"} | dict.fromkeys(
    ("test", "testing", "val", "valid", "validation"), "test"
)
_FILLERS = frozenset("data dataset files image images img imgs photos pictures seg set split".split())  # noqa: SIM905
_UNLABELLED = re.compile(
    "(un|not|non)(label+ed|sorted|tagged|classified|categori[sz]ed|annotated|assigned|identified|determined|reviewed)"
    "|nolabels?|to(be)?(label(l?ed)?|sort(ed)?|(class|ident)if(y|ied))"
    "|(unknowns?|unidentified|unidentifiable)(animals?|species|objects?)?|nocvresult"
)
_PLACEHOLDERS = frozenset(("-", "-1", "?", "#n/a", "n/a"))
# Cameras and programs make these folders, which say nothing of what is in them.
_MERE_PHOTOS = re.compile(
    r"(google |my |all )?(photos|pictures|images)( from)?|dcim|camera (roll|uploads)|(new|untitled) folder"
)
_CARD_FOLDER = re.compile(
    r"[1-9]\d\d(CANON|NIKON|APPLE|MSDCF|OLYMP|MEDIA|ANDRO|GOPRO|RECNX|BTCF_?|_[A-Z]{4}|EOS\w\w|[A-Z]{1,3}_?\d{2,4})"
)
_BUNDLE = re.compile(r".+\.(\w+library|\w*bundle|lrdata|cocatalog|app|framework)")
_ANNOTATIONS = (
    "(mask|seg|segmentation(class|object)?|depth|alpha|matte|label|annotation|gt|ground[ _-]?truth|trimap|normal"
    "|superpixel|probabilitie|thumb|thumbnail)s?"
)
COMPANION = re.compile(rf"[._ -]{_ANNOTATIONS}([._ -]?\d+)?$", re.IGNORECASE)  # ends the stem of a mask or the like
_DOUBTFUL = frozenset(("na", "nan", "none", "null"))  # Each is a class in some data set.
_SYSTEM_FOLDERS = frozenset(
    {
        *("__macosx", "network trash folder", "temporary items"),
        *("$recycle.bin", "recycler", "system volume information", "lost+found"),
        *("#recycle", "#snapshot", "@eadir", "@sharebin", "@sharesnap", "@tmp"),  # Synology
        *("@recycle", "@recently-snapshot", "@transcode", "@__thumb", "network recycle bin"),  # QNAP
        *("~snapshot", "~snapsrv", "$recycle", "@recycle.bin", "trashbox"),
    }
)


def _words(name: str) -> list[str]:
    """A number or a year is no word."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def _core(name: str) -> list[str]:
    """Return the words of a name such as `seg_train`, `TrainSet` or `unlabeled2017`, but those that say nothing."""
    return [word for word in _words(name) if word not in _FILLERS]


def split_of(name: str) -> str | None:
    return SPLIT_NAMES.get(" ".join(_core(name)))


def means_unlabelled(name: str) -> bool:
    mere = _MERE_PHOTOS.fullmatch(" ".join(_words(name))) or _CARD_FOLDER.fullmatch(name)
    return bool(mere) or says_unsorted(name) or is_placeholder(name)


def is_placeholder(name: str) -> bool:
    return name.casefold() in _PLACEHOLDERS


def says_unsorted(name: str) -> bool:
    """Return whether a folder's name says that its photos have no label, so that no folder in it is a class."""
    if (words := _core(name))[:1] == ["category"]:  # An export marks a real class so.
        return False
    plain = not {"unlabelled", "unlabeled"}.isdisjoint(words) or words[:1] in (["unknown"], ["unidentified"])
    return plain or _UNLABELLED.fullmatch("".join(words)) is not None


def names_companions(name: str) -> bool:
    """Return whether a name has a word such as `mask`. Three of those words are more often classes, as folders."""
    return re.search(rf"\b(?!normal|alpha|matte){_ANNOTATIONS}\b", " ".join(_words(name))) is not None


def may_mean_unlabelled(name: str) -> bool:
    return name.casefold() in _DOUBTFUL


def is_wrapper(name: str) -> bool:
    """Whether a folder's name says only that it holds images."""
    return (bool(_words(name)) and not _core(name)) or means_unlabelled(name) or split_of(name) is not None


def is_system_folder(name: str) -> bool:
    return name.casefold() in _SYSTEM_FOLDERS or _BUNDLE.fullmatch(name.casefold()) is not None
