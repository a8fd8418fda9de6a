"""The log of a run of format 1 or 2, made from its corrections and its rounds. Its ids are the old names."""

import json
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from ...data.sources.finder import plain_path
from ...data.sources.tables import read_table
from ..round_files import stored_arrays
from ..rounds import DiscoveryRun
from .history import Edit, read_edits, read_history
from .rounds import has_answers, inputs_of

Event = dict[str, Any]


class _Converter:
    def __init__(self, rounds: list[DiscoveryRun]) -> None:
        """A row without a content means the photo that was last at its path. `rounds` are the oldest first."""
        self.contents, self.folders = dict[str, str](), dict[str, str]()
        self.used: dict[tuple[str, str], int] = {}  # the first round that gave a photo a label
        for past in rounds:
            inputs = inputs_of(past)
            self.used = dict.fromkeys(zip(inputs.contents, inputs.labels, strict=True), past.round) | self.used
            self.contents |= zip(map(plain_path, past.shards().paths()), inputs.contents, strict=True)
            self.folders = {name: name for name in sorted({*inputs.own} - {""})}

    def content(self, edit: Edit) -> str:
        return self.contents.get(edit.key, edit.key)

    def event(self, edits: Iterable[Edit], **more: Any) -> Event:
        by_content, rejections = {self.content(edit): edit for edit in edits}, {}
        for content, edit in by_content.items():
            with suppress(ValueError, TypeError):
                rejections[content] = [str(name) for name in json.loads(edit.rejected or "[]")]
        labels = {content: edit.label for content, edit in by_content.items()}
        photos = {content: (edit.path, edit.replaced) for content, edit in by_content.items()}
        return {"labels": labels, "rejections": rejections, "photos": photos, **more}


def events_of(run: DiscoveryRun) -> list[Event]:
    """Return the rounds, with the actions and the edits of tables between them, and then what was changed since."""
    rounds = [past for past in reversed(run.newest_first()) if past.started and has_answers(past)]
    convert, entries = _Converter(rounds), read_history(run)
    # Deleting either table forgot what it held.
    entries = [entry for entry in entries if (run.moves_file if entry.moves else run.edits_file).exists()]
    now = {convert.content(edit): edit for edit in read_edits(run)}
    rows = read_table(run.moves_file, ("parent", "child")) if run.moves_file.exists() else ()
    moves = {child: parent for _, (parent, child) in rows if parent and child}

    first, last, moved = dict[str, Edit | None](), dict[str, Edit](), dict[str, str]()
    touched: dict[str, int] = {}  # the round of each photo's first action
    actions: list[tuple[float, Event]] = []
    for entry in entries:
        for before, after in entry.edits:
            touched.setdefault(convert.content(after), entry.round)
            first.setdefault(convert.content(after), before)
            last[convert.content(after)] = after
        places = {node: parent for node, (_, parent) in entry.moves.items() if node in moves}
        moved |= places
        action = convert.event(entry.chosen, text=entry.text, names=entry.renaming, moves=places, asked=entry.asked)
        actions.append((entry.round + 0.5, action))
    for past in rounds:
        categories = [*past.record()["split"]["known"], *_new_names(past)]
        actions.append((past.round, {"origin": "round", "round": past.round, "categories": categories}))

    typed = defaultdict[int, list[Edit]](list)  # by the round whose table was edited
    for key, edit in (now | first).items():
        if edit:
            next_round = convert.used.get((key, edit.label), rounds[-1].round + 1)
            typed[min(next_round - 1, touched.get(key, next_round))].append(edit)
    actions += [(n + 0.25, convert.event(edits, origin="table", text="Edited a table")) for n, edits in typed.items()]

    events: list[Event] = [{"origin": "files", "folders": convert.folders}]
    events += [event for _, event in sorted(actions, key=lambda action: action[0])]
    differing = (edit for key, edit in now.items() if key in last and edit[1::4] != last[key][1::4])
    since = convert.event(differing, origin="table", text="Edited a table")
    since["labels"] |= dict.fromkeys(last.keys() - now.keys())
    events += [since] * bool(since["labels"])
    if others := {node: parent for node, parent in moves.items() if moved.get(node) != parent}:
        events.append({"origin": "table", "text": f"Edited {run.moves_file.name}", "moves": others})
    return events


def _new_names(run: DiscoveryRun) -> list[str]:
    with stored_arrays(run.findings_file) as findings:
        return list(findings["names"].tolist())
