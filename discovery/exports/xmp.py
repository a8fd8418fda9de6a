"""XMP sidecars with hierarchical keywords, laid out as the photos are."""

import os
import posixpath
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from xml.sax.saxutils import escape

from ...console import warn
from ...errors import some
from .album import Album, Photo
from .naming import LONGEST
from .placing import LISTED, Entry, place

_RAW = frozenset(".3fr .arw .cr2 .cr3 .crw .iiq .nef .nrw .orf .pef .raf .raw .rw2 .rwl .sr2 .srw".split())  # noqa: SIM905
_NOT_IN_XML = re.compile(r"[\x00-\x1f\ud800-\udfff\ufffe\uffff]")
# Neither program can escape its separator, so a name gets one that looks like it.
_LIKE = {"|": "\N{BROKEN BAR}", "/": "\N{DIVISION SLASH}"}
_PACKET = """\
<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/" x:xmptk="Taxoscope">
 <rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
  <rdf:Description rdf:about=""
    xmlns:dc="http://purl.org/dc/elements/1.1/"
    xmlns:lr="http://ns.adobe.com/lightroom/1.0/"
    xmlns:digiKam="http://www.digikam.org/ns/1.0/"
    xmlns:taxoscope="urn:taxoscope:xmp:1/">
   {}
  </rdf:Description>
 </rdf:RDF>
</x:xmpmeta>
<?xpacket end="w"?>
"""


def _element(tag: str, text: str) -> str:
    return f"<{tag}>{escape(_NOT_IN_XML.sub(' ', text))}</{tag}>"


def _array(tag: str, kind: str, items: Iterable[str]) -> str:
    listed = "".join(_element("rdf:li", item) for item in dict.fromkeys(items))
    return f"<{tag}><rdf:{kind}>{listed}</rdf:{kind}></{tag}>"


def _sidecar(photo: Photo) -> str:
    answer = photo.answer
    keywords = [["Taxoscope", *photo.lineage], *(["Taxoscope flags", flag] for flag in photo.flags)]

    def joined(separator: str) -> list[str]:
        return [separator.join(name.replace(separator, _LIKE[separator]) for name in names) for names in keywords]

    properties = [
        _array("dc:subject", "Bag", [*photo.lineage, *photo.flags]),
        _array("lr:hierarchicalSubject", "Bag", joined("|")),
        _array("digiKam:TagsList", "Seq", joined("/")),
        _element("taxoscope:Category", answer["category"]),
        _element("taxoscope:Confidence", str(answer["confidence"])),
        _element("taxoscope:Source", answer["source"]),
    ]
    return _PACKET.format("\n   ".join(properties))


def write(album: Album, out: Path) -> None:
    """`a.jpg.xmp` for digiKam and darktable. Lightroom reads `a.xmp`, and only for a raw file of that name."""

    @cache
    def raw_stems(folder: str) -> set[str]:
        names = map(posixpath.splitext, os.listdir(album.root / folder))
        return {posixpath.join(folder, stem) for stem, suffix in names if suffix.casefold() in _RAW}

    entries, too_long = dict[str, Entry](), []
    for photo in album.photos:
        (folder, name), stem = posixpath.split(photo.path), posixpath.splitext(photo.path)[0]
        if len(os.fsencode(f"{name}.xmp")) > LONGEST:
            too_long.append(photo.path)
            continue
        entries[f"{photo.path}.xmp"] = entry = Entry.text(_sidecar(photo))
        if stem in raw_stems(folder):
            entries.setdefault(f"{stem}.xmp", entry)
    place(out, "xmp", entries, (), shared=True)
    if too_long:
        warn(f"{len(too_long):,} photos' names leave no room for '.xmp'. Shorten them: {some(too_long, LISTED)}.")
