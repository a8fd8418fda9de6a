"""What a command of `discover` names, and what its run keeps from the commands before it."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..console import say, warn
from ..data.lists import packaged
from ..data.sources.columns import ColumnNames
from ..errors import TaxoscopeError
from ..inference.devices import best_device
from ..records.config import Config
from ..records.migrations.rounds import options_of
from ..records.round_files import Inputs, Options
from ..records.rounds import DiscoveryRun
from ..storage import write_json
from ..trainer import recipes
from ..trainer.tracking.names import as_typed
from ..urls import without_secrets
from .annotations.table_edits import is_issued
from .annotations.tables import is_edits
from .suggestions.candidates import Candidates, read_candidates

NONE, DEFAULT = "none", "default"  # the values that drop a kept option, and a kept setting
GPU_BACKBONE = "facebook/dinov2-base"  # in place of the recipe's, which suits a CPU
# A run keeps these even if nobody gave them, since defaults differ by machine and release.
_OWN = ("model.", "augment.")


class Arguments(NamedTuple):
    """What the command names. None leaves an option as the run has it."""

    name: str
    labels: Path | None = None
    taxonomy: Path | None = None
    skip_bad: bool | None = None
    label_level: int | str | None = None
    overrides: recipes.Overrides = ()
    label_key: str | None = None
    path_column: str | None = None
    label_column: str | None = None
    keep_classes: Sequence[str] = ()
    names: Path | None = None


def default_backbone() -> dict[str, str]:
    return {"model.backbone": GPU_BACKBONE} if best_device(quiet=True).type == "cuda" else {}


def _level(given: int | str) -> int | None:
    if str(given) != NONE and not str(given).removeprefix("-").isdecimal():
        raise TaxoscopeError(f"--label-level is {given}. Give the depth of the class folders, or {NONE}.")
    return None if given == NONE else int(given)


def _over(given: str | None, kept: str | None) -> str | None:
    return kept if given is None else None if given == NONE else given


def _beside(run: DiscoveryRun, was: str | None, noted: str | None) -> str | None:
    """Return a kept file's place. A run that was copied or moved together with that file uses its own."""
    if not (was and noted and os.path.isabs(noted)) or was == str(run.folder.resolve()):
        return noted
    own = (run.folder.resolve() / os.path.relpath(os.path.realpath(noted), was)).resolve()
    return str(own) if own.exists() else noted


class ResolvedOptions:
    """A command's options and settings, over those that its run has kept."""

    def __init__(self, given: Arguments, run: DiscoveryRun) -> None:
        self.given, self._run = given, run
        last = next((past for past in run.newest_first() if past.started), None)
        if run.options_file.exists():
            kept = Options.load(run.options_file)
            files = kept.labels, kept.taxonomy, kept.names
            kept.labels, kept.taxonomy, kept.names = (_beside(run, kept.run, noted) for noted in files)
        else:
            kept = options_of(run, last, recipes.load("discover").flat()) if last else Options()
        self._typed = recipes.settings_in(given.overrides)
        if (method := self._typed.get("method.name", "discover")) != "discover":
            raise TaxoscopeError(f"method.name={method} is for `taxoscope train`. Leave it out.")
        dropped = {key for key, value in self._typed.items() if value == DEFAULT and key != "tracking.experiment"}
        usual = recipes.load("discover").flat()
        self._typed |= {key: usual[key] for key in dropped & usual.keys()}  # an unknown key is left to be refused
        own = {key: value for key, value in last.config().flat().items() if key.startswith(_OWN)} if last else {}
        if "model.backbone" in dropped or "model.backbone" not in own | kept.settings | self._typed:
            self._typed, dropped = self._typed | default_backbone(), dropped | {"model.backbone"}
        self._dropped = dropped
        # Those that equal today's defaults go without saying, and are read from the round again next time.
        kept_settings = {key: value for key, value in own.items() if value != usual.get(key)} | kept.settings
        self._kept = {key: value for key, value in kept_settings.items() if key not in self._typed}

        named = given.labels if str(given.labels) != NONE else None
        self.passed_back = None
        if named and not given.label_column and not (kept.label_column and self._noted(named) == kept.labels):
            self.passed_back = named if is_edits(named) or is_issued(named) else None
        self.keeps_table = kept.labels is not None and given.labels in (None, self.passed_back)
        self.keeps_tree = kept.taxonomy is not None and given.taxonomy is None
        self.keeps_names = kept.names is not None and given.names is None
        self.options = Options(
            run=str(run.folder.resolve()),
            labels=kept.labels if self.keeps_table else self._noted(None if self.passed_back else given.labels),
            taxonomy=kept.taxonomy if self.keeps_tree else self._noted(given.taxonomy, "tree_{}.csv"),
            names=kept.names if self.keeps_names else self._noted(given.names, "tree_{}.csv"),
            skip_bad=kept.skip_bad if given.skip_bad is None else given.skip_bad,
            label_level=kept.label_level if given.label_level is None else _level(given.label_level),
            label_key=_over(given.label_key, kept.label_key),
            keep_classes=[]
            if list(given.keep_classes) == [NONE]
            else sorted({*kept.keep_classes, *given.keep_classes}),
        )
        same_table = self.options.labels is not None and self.options.labels == kept.labels
        self.options.path_column = _over(given.path_column, kept.path_column if same_table else None)
        self.options.label_column = _over(given.label_column, kept.label_column if same_table else None)
        if self.options.labels is None and (self.options.path_column or self.options.label_column):
            raise TaxoscopeError("--path-column and --label-column are for your own table of --labels. Give that too.")
        self.table = self._file(self.options.labels, self.keeps_table, given.labels)
        self.tree = self._file(self.options.taxonomy, self.keeps_tree, given.taxonomy)
        self.config = self._configured()
        self.candidates = Candidates({})
        if self.options.names and (run.folder / self.options.names).exists():
            self.candidates = read_candidates(run.folder / self.options.names)
        elif self.options.names and last and last.inputs_file.exists():
            say(f"{run.folder / self.options.names} has gone, so the run's own copy of it is used.")
            self.candidates = Candidates(Inputs.load(last.inputs_file).candidates)
            self.keeps_tree |= self.options.taxonomy is None and any(self.candidates.parents.values())

    def _noted(self, path: Path | None, pattern: str | None = None) -> str | None:
        if path is None or str(path) == NONE:
            return None
        place, folder = (packaged(str(path), pattern) if pattern else path).absolute(), self._run.folder.resolve()
        return str(place.resolve().relative_to(folder) if place.resolve().is_relative_to(folder) else place)

    def _file(self, noted: str | None, kept: bool, given: Path | None) -> Path | None:
        """A kept file is read again, so that edits to it count. If it has gone, the run's copy takes its place."""
        if not (noted and kept):
            return given if noted else None
        if not (path := self._run.folder / noted).exists():
            say(f"{path} has gone, so the run's own copy of it is used.")
        return path if path.exists() else None

    def _configured(self) -> Config:
        config = recipes.load("discover", self._kept, self._typed)
        if config.tracking.uri or os.environ.get("MLFLOW_TRACKING_URI"):
            tracking = {key: value for key, value in self._typed.items() if key not in self._dropped}
            config = recipes.load("discover", self._typed, {"tracking.enabled": True}, self._kept, tracking)
        if self.sets("train.steps") and str((self._kept | self._typed)["train.steps"]) == "0" and config.train.steps:
            if "train.steps" in self._typed:
                raise TaxoscopeError("train.steps=0 trains nothing, but method.finetune is true. Set that to false.")
            del self._kept["train.steps"]
        return config

    @property
    def columns(self) -> ColumnNames:
        return ColumnNames(self.options.path_column, self.options.label_column)

    def sets(self, key: str) -> bool:
        return key in self._kept | self._typed and key not in self._dropped

    def allow_for(self, known: int) -> None:
        """Give up a kept number of categories that the labels have outgrown."""
        if isinstance(classes := self._kept.get("classes"), int) and classes < known:
            warn(f"classes={classes} is no longer kept, since {known} classes are labelled. The number is estimated.")
            del self._kept["classes"]
            self.config = self._configured()

    def announce(self) -> None:
        options, given, kept = self.options, self.given, dict[str, str]()
        for flag, noted, keeps in (
            ("--labels", options.labels, self.keeps_table),
            ("--taxonomy", options.taxonomy, self.keeps_tree and options.taxonomy is not None),
            ("--names", options.names, self.keeps_names),
        ):
            kept |= {f"{flag} {self._run.folder / noted}" if noted else flag: f"{flag} {NONE}"} if keeps else {}
        if options.label_level and given.label_level is None:
            kept[f"--label-level {options.label_level}"] = f"--label-level {NONE}"
        for name in ("label_key", "path_column", "label_column"):
            if (value := getattr(options, name)) and getattr(given, name) is None:
                kept[f"{(flag := '--' + name.replace('_', '-'))} {value}"] = f"{flag} {NONE}"
        for name in (name for name in options.keep_classes if name not in given.keep_classes):
            kept[f"--keep-class {name}"] = f"--keep-class {NONE}"
        if options.skip_bad and given.skip_bad is None:
            kept["--skip-bad"] = "--no-skip-bad"
        kept |= {f"{key}={as_typed(value)}": f"KEY={DEFAULT}" for key, value in self._kept.items()}
        if kept:
            say(f"Kept from before: {' '.join(kept)}. To drop one, give {' or '.join(dict.fromkeys(kept.values()))}.")

    def store(self) -> None:
        values = self.config.flat()
        keys = [key for key in self._kept | self._typed if self.sets(key) and key in values]
        settings = {key: values[key] for key in keys}
        if (uri := settings.get("tracking.uri")) and without_secrets(uri) != uri:
            say("tracking.uri may hold a password, so it is not kept. Give it each time, or set MLFLOW_TRACKING_URI.")
            del settings["tracking.uri"]
        write_json(self._run.options_file, self.options.model_dump() | {"settings": settings})
