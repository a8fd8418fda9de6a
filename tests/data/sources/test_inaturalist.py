import pytest
from helpers import picture
from packed import labels

import taxoscope
from taxoscope import TaxoscopeError
from taxoscope.data.shards import Shards

SPECIES = {
    "00000_Animalia_Mollusca_Gastropoda__Plakobranchidae_Elysia_crispata": "Elysia crispata",
    "00001_Animalia_Chordata_Aves_Suliformes_Sulidae_Morus_alba": "Morus alba (Sulidae, Morus)",
    "00002_Plantae_Tracheophyta_Magnoliopsida_Rosales_Moraceae_Morus_alba": "Morus alba (Moraceae, Morus)",
    "00003_Plantae_Tracheophyta_Magnoliopsida_Malpighiales_Salicaceae_Salix_alba": "Salix alba",
}


def lay_out(root, *splits):
    files = [(f"{split}/{folder}/a.jpg", name) for split in splits for folder, name in SPECIES.items()]
    for seed, (path, _) in enumerate(files):
        picture(root / path, seed)
    return dict(files)


def test_the_makers_folders_give_classes_splits_and_a_tree(tmp_path):
    expected = lay_out(tmp_path / "in", "train_mini", "val")
    picture(tmp_path / "in/public_test/x.jpg", 99)
    (tmp_path / "in/train_mini.json").write_text("{}")
    out = taxoscope.pack(tmp_path / "in", tmp_path / "out")
    manifest = Shards(str(out)).manifest
    assert labels(out) == expected and manifest.classes == list(SPECIES.values())
    assert manifest.counts == {"train": 4, "test": 4}
    parents = {child: parent for parent, child in manifest.taxonomy}

    def lineage(name):
        return [*lineage(parents[name]), name] if name in parents else [name]

    assert lineage("Elysia crispata")[2:-1] == ["Mollusca", "Gastropoda", "Plakobranchidae", "Elysia"]
    assert lineage("Morus alba (Sulidae, Morus)")[3:-1] == ["Aves", "Suliformes", "Sulidae", "Morus (Sulidae)"]
    assert lineage("Morus alba (Moraceae, Morus)")[:4] == lineage("Salix alba")[:4]


@pytest.mark.parametrize(("splits", "taken"), [(["val"], "val"), (["train_mini", "train"], "train")])
def test_the_largest_split_there_is_trains(tmp_path, monkeypatch, splits, taken):
    lay_out(tmp_path / "inat21", *splits)
    monkeypatch.setenv("TAXOSCOPE_DATASETS", str(tmp_path))
    shards = Shards(str(taxoscope.pack("dataset:inat21", tmp_path / "out")))
    assert {path.split("/")[0] for path in shards.paths()} == {taken} and shards.manifest.counts["train"] == 4


def test_a_folder_that_names_no_species_is_refused(tmp_path):
    lay_out(tmp_path / "in", "train")
    picture(tmp_path / "in/train/mine/x.jpg", 9)
    with pytest.raises(TaxoscopeError, match="train/mine is not named after a species"):
        taxoscope.pack(tmp_path / "in", tmp_path / "out")
