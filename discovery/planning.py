"""What the next round is told: each photo's label, the anchors, the tree, and the last answers."""

from collections.abc import Sequence

import numpy as np

from ..console import say, warn
from ..data.shards import Shards
from ..data.sources.patterns import shown
from ..data.taxonomy import Taxonomy
from ..errors import TaxoscopeError, some
from ..inference.naming import is_unnamed
from ..records.config import Config
from ..records.round_files import Inputs
from ..records.rounds import DiscoveryRun
from .annotations.anchors import choose_anchors
from .annotations.corrections import Corrections
from .annotations.replay import with_moves
from .options import ResolvedOptions
from .scanning import Scan


class Plan:
    """Lists follow the photos of a scan, and hold the ids of categories."""

    def __init__(self, scan: Scan, corrections: Corrections, name: str, config: Config) -> None:
        self.said, self._scan, self._name, self._config = corrections.said, scan, name, config
        self._current = corrections.current if corrections.has_answers else None
        self.own = [self.said.folders.get(label, "") for label in scan.labels or ()]
        self.labels = [self.said.labels.get(key, own) for key, own in zip(scan.contents, self.own, strict=True)]
        self._round = corrections.next_round
        free = {key: image for image, key in enumerate(scan.contents) if not self.labels[image]}
        anchors = choose_anchors(self._current, set(free)) if self._current else {}
        self.anchors = {free[key]: id for key, id in anchors.items()} if len(anchors) < len(free) else {}

    def require_unlabelled(self, held_out: np.ndarray) -> None:
        if self._config.split.known_classes is None and all(np.array(self.labels, bool) | held_out):
            raise TaxoscopeError(
                f"Every photo in {shown(self._name)} is labelled, so there is nothing to discover. Put unsorted photos "
                "into a folder named unlabelled or, to hide labels for a benchmark, set split.known_classes and "
                "split.label_fraction."
            )

    @property
    def _classes(self) -> dict[str, str]:
        """The id of each class, by its name."""
        return {self.said.name(id): id for id in sorted({*self.labels, *self.anchors.values()} - {""}, reverse=True)}

    def tree(
        self, options: ResolvedOptions, run: DiscoveryRun, own_edges: Sequence[tuple[str, str]]
    ) -> Taxonomy | None:
        """Return the given tree after the moves, with a leaf for each class and for no new category.

        Without one, a tree of --names serves. A learned tree in which something was moved counts as given.
        """
        current, classes = self._current, self._classes
        last = next((past.photos for past in run.newest_first() if past.photos.exists()), None)
        if options.tree:
            tree = Taxonomy.named(str(options.tree))
        elif edges := (options.keeps_tree and last and Shards(str(last)).manifest.taxonomy) or own_edges:
            tree = Taxonomy(edges)
        elif options.candidates.tree:
            tree = options.candidates.tree
        elif current and current.moves:
            tree = current.tree
        else:
            return None
        tree = tree.spelled_as(classes)
        stale = {name for name in tree.names if is_unnamed(name.partition(".")[0]) and name not in classes}
        parents, root = (
            {child: parent for parent, child in tree.edges if stale.isdisjoint((parent, child))},
            tree.names[0],
        )
        filed, unplaced = {self.said.name(id) for id in self.own if id} & set(self._scan.labels or ()), []
        for name in sorted(classes.keys() - parents.keys() - {root}):
            parent = current.parent(name) if current and name in current.numbers else None
            if parent in tree.index or name not in filed or (current and name in current.moves):
                parents[name] = parent if parent and parent in tree.index else root
            else:
                unplaced.append(name)
        if unplaced and options.given.taxonomy is None:
            warn(f"the tree lacks {some(unplaced)}, now under its root. To move them, edit and pass back taxonomy.csv.")
            parents |= dict.fromkeys(unplaced, root)
        moves = current.moves if current else {}
        if moves:
            say(f"Using the {len(moves):,} moves in {run.moves_file}. Delete that file to forget them.")
        moved = with_moves(
            parents, {node: to for node, to in moves.items() if node in {*parents, *moves.values()}}, root
        )
        return Taxonomy(moved.edges, tree.source)

    def inputs(self, images: Sequence[int], shards: Shards, candidates: dict[str, str]) -> Inputs:
        """Return the round's inputs, for shards that hold these of the scan's `images`."""
        classes, contents, before = self._classes, [self._scan.contents[image] for image in images], []
        if current := self._current:
            round = current.round
            # A photo that keeps its label was in that class. Of any other, the model's own answer counts.
            kept = current.labelled & (current.category == current.became[round.issued])
            own = np.array(round.inputs.own, bool) & kept
            earlier = current.became[np.where(own, round.issued, round.model.category)].tolist()
            answers = zip(round.inputs.contents, earlier, round.model.confidence.tolist(), strict=True)
            by_content = {key: (current.names[number], chance) for key, number, chance in answers}
            before = [by_content.get(key) for key in contents]
        return Inputs(
            round=self._round,
            paths=list(shards.paths()),
            trained_on=shards.manifest.counts["train"],
            contents=contents,
            own=[self.own[image] for image in images],
            labels=[self.labels[image] and classes[self.said.name(self.labels[image])] for image in images],
            anchors={place: self.anchors[image] for place, image in enumerate(images) if image in self.anchors},
            ids=classes,
            before=before,
            candidates=candidates,
            used_names=sorted(filter(is_unnamed, self.said.used_names)),
        )
