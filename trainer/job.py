"""Everything that can be checked before torch is imported or a device is touched."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ..console import say
from ..data.shards import Shards
from ..data.shards.in_place import Changed
from ..data.shards.indexing import is_read_in_place, names_tars, stored_index
from ..data.shards.locating import Data, make_ready, spare_index
from ..data.shards.workers import ALONE, Team
from ..data.sources.patterns import find_archives, shown
from ..data.split import Split, draw_split
from ..data.taxonomy import Taxonomy
from ..errors import TaxoscopeError, some
from ..methods.outside import require_trust
from ..methods.settings import Setup
from ..records.config import Config, may_change
from ..records.run import Run
from ..urls import is_url, without_secrets
from . import recipes
from .recipes import Overrides
from .tracking.names import as_typed

if TYPE_CHECKING:
    from ..methods.method import Guide

INDEX = ".tar-index"  # in the folder that --run names, if --data names other people's tars
VERIFIED_BYTES = 2**28  # smaller shards are checked whole at the start; all are checked image by image


class Job(NamedTuple):
    config: Config  # with the defaults that depend on the data filled in
    shards: Shards
    split: Split
    run: Run
    estimate: dict[str, Any] | None = None  # of the number of categories, if the images have been clustered
    guide: "Guide | None" = None

    def changes(self) -> list[str]:
        """The settings that are not as the run started with them, among those that a resume must keep."""
        before, now = self.run.config().flat(), self.config.flat()
        if now["classes"] == "auto" and (self.run.record()["estimate"] or {}).get("used"):
            before["classes"] = "auto"
        changed = [key for key in before | now if before.get(key) != now.get(key) and not may_change(key)]
        return [f"{key} from {before.get(key)} to {now.get(key)}" for key in changed]

    def summary(self) -> str:
        pools = self.split.pools
        return (
            f"{self.config.recipe}: {len(pools.labelled):,} labelled and {len(pools.unlabelled):,} unlabelled images, "
            f"{len(pools.known)} of {self.config.classes} classes known."
        )

    def check_resume(self) -> None:
        if not self.run.started:
            if any(self.run.checkpoints.glob("step-*")):
                raise TaxoscopeError(f"{self.run.record_file} is missing. Restore it, or give --run a new folder.")
            return
        if changes := ", ".join(self.changes()):
            raise TaxoscopeError(
                f"{self.run.folder} cannot resume with a change of {changes}. Undo that, or give --run a new folder."
            )
        if self.run.record()["split"]["hash"] != self.split.hash:
            raise TaxoscopeError(
                f"{self.shards.location} holds other images or labels than {self.run.folder} started on. "
                "Give --data the same shards, or --run a new folder."
            )


def _resolve(config: Config, split: Split, ranks: int) -> Config:
    known = len(split.pools.known)
    if config.classes is None and not split.drawn:
        raise TaxoscopeError(
            f"The data is partly labelled, with {known} known classes, so the total is not known. "
            "Set classes=N, counting known and novel ones, or classes=auto."
        )
    if config.train.steps and not known:
        raise TaxoscopeError(
            "No photo is labelled, and training needs labels. Label a few, or set train.steps=0 method.finetune=false."
        )
    classes = config.classes or len(split.classes)
    if classes != "auto" and classes < (least := max(known, config.method.fewest_classes)):
        raise TaxoscopeError(f"classes={classes} is too few for {known} known classes. Set it to at least {least}.")
    settings = config.split.model_copy(update={"known_classes": config.split.known_classes or known or None})
    unlabelled, batch_size = len(split.pools.unlabelled), config.train.batch_size
    method = config.method.checked(Setup(classes, known, unlabelled, split.drawn, bool(split.tree), batch_size, ranks))
    return config.model_copy(update={"classes": classes, "split": settings, "method": method})


def as_stored(config: Config, typed: Overrides, run: Run, trust_code: bool) -> Config:
    """Return the settings with which a command resumes `run`: the run's own, under those that were `typed`.

    `config` is what the command would begin a new run with. The name of another recipe counts as typing all of it.
    """
    if not run.started or (stored := run.config()).recipe != config.recipe:
        return config
    require_trust(stored.method.name, run.folder, trust_code or stored.method.name == config.method.name)
    own, now = stored.flat(), config.flat()
    if (run.record()["estimate"] or {}).get("used"):
        own["classes"] = "auto"
    if now["tracking.uri"] and without_secrets(now["tracking.uri"]) == own["tracking.uri"]:
        own["tracking.uri"] = now["tracking.uri"]  # A password is never stored.
    resumed = recipes.resolve(own, typed)
    kept = [
        f"{key}={as_typed(value)}"
        for key, value in resumed.flat().items()
        if now.get(key) not in (value, None) and not key.startswith(("description", "published", "departures"))
    ]
    if kept:
        say(f"{run.folder} keeps the settings that it began with: {' '.join(kept)}.")
    return resumed


def check_start(config: Config, ranks: int) -> None:
    """Refuse what can be refused before the data is opened."""
    if config.train.batch_size < ranks:
        raise TaxoscopeError(
            f"train.batch_size={config.train.batch_size} is smaller than the {ranks} ranks that share it. "
            "Raise it, or use fewer ranks."
        )


def label_key_for(data: str, given: str | None, runs: list[Run]) -> str | None:
    """Return the field that labels tars. Runs that have started on tars keep theirs."""
    for run in runs:
        if run.started and (record := run.record()).get("index") and names_tars(data):
            if given not in (None, kept := record.get("label_key")):
                began = f"with --label-key {kept}" if kept else "without --label-key"
                raise TaxoscopeError(f"{run.folder} began {began}. Keep to that, or give --run a new folder.")
            return kept
    return given


def prepare(config: Config, data: str | Data, folder: Path, ranks: int) -> Job:
    """`data` names a folder that `pack` wrote, or is what `make_ready` returned."""
    check_start(config, ranks)
    run = Run(folder)
    shards = (Data(data) if isinstance(data, str) else data).open(expected=run.started)
    shards.verify(VERIFIED_BYTES)
    split = draw_split(shards, config.split, needs_labels=not config.method.needs_guide)
    job = Job(_resolve(config, split, ranks), shards, split, run)
    job.check_resume()
    return job


def _data_to_score(run: Run, given: str | None, team: Team) -> Data:
    """The run's own index serves its tars wherever they are now. Other tars get an index outside the run."""
    record = run.record()
    stored = record["data"] if is_url(record["data"]) else str(run.folder / record["data"])
    name, label_key = given or stored, record.get("label_key")
    if not names_tars(name):
        if given is None and not is_url(stored) and (record.get("index") or not Path(stored).exists()):
            raise TaxoscopeError(f"The run's shards are no longer in {stored}. Say where they are with --data.")
        return make_ready(name, run.folder / INDEX, None, team) if is_read_in_place(name) else Data(name)
    index = run.folder / (record.get("index") or INDEX)
    if team.on_first(lambda: stored_index(index) is not None):
        try:
            return make_ready(name, index, label_key, team, fixed=True)
        except Changed:
            if list(map(shown, find_archives(name))) == find_archives(stored):
                raise
    return make_ready(name, spare_index(name, label_key, run.folder if team.size > 1 else None), label_key, team)


def reopen(folder: Path, data: str | None, team: Team = ALONE) -> Job:
    """An existing run, to be scored on its own shards or on others with the same known classes.

    Tars that have no index are indexed by the ranks of `team`, which must all make this call.
    """
    run = Run(folder).require()
    config, record = run.config(), run.record()
    shards, known = _data_to_score(run, data, team).open(), tuple(record["split"]["known"])
    shards.verify(VERIFIED_BYTES)
    own, other = record["model"].get("levels") or {}, shards.manifest.levels
    if any(list(other[kind]) != own[kind] for kind in own.keys() & other.keys()):
        raise TaxoscopeError(
            f"The deep images in {shards.location} were brought to eight bits by another range than those of {folder}. "
            "Pack both sets together, or use `taxoscope predict` on the original files."
        )
    settings = config.split
    if set(known) <= set(shards.manifest.classes):
        settings = settings.model_copy(update={"known_classes": known})
    split = draw_split(shards, settings, Taxonomy(record["tree"]) if record["tree"] else None, needs_labels=bool(known))
    if split.pools.known != known:
        raise TaxoscopeError(
            f"{shards.location} has other known classes than {folder} was trained on: {some(split.pools.known)}, "
            f"not {some(known)}. Give --data shards with the same classes."
        )
    return Job(config, shards, split, run)
