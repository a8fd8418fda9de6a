import json
import shutil

import numpy as np
import pytest
import torch
from helpers import command, photo, picture, table
from PIL import Image

import taxoscope
from taxoscope import TaxoscopeError
from taxoscope.cache import MOST_SMALL
from taxoscope.inference.answers import Answerer
from taxoscope.inference.stored import load_model
from taxoscope.launcher import api
from taxoscope.methods.backbones.building import Backbone
from taxoscope.methods.settings import GcdSettings


def test_predict_repeats_discover_from_a_folder_or_shards(discovered, tmp_path):
    command("predict", discovered / "run", discovered / "photos", "--out", tmp_path / "folder.csv")
    api.predict(discovered / "run", taxoscope.pack(discovered / "photos", tmp_path / "s"), tmp_path / "shards.csv")
    issued, *found = (
        {row["path"]: (row["category"], row["parent"], row["novel"]) for row in table(file)}
        for file in (discovered / "run/assignments.csv", tmp_path / "folder.csv", tmp_path / "shards.csv")
    )
    assert found == [issued, issued] and len(issued) == 100
    assert "'=1+1" in {category for category, _, _ in issued.values()}


@pytest.mark.parametrize("adapt", [False, True])
def test_the_model_file_alone_answers_for_new_files_and_pil_images(discovered, names, tmp_path, adapt):
    files = [photo(tmp_path / f"{tint}.png", 77, tint) for tint in range(4)]
    predictor = taxoscope.load(shutil.copy(discovered / "run/model.safetensors", tmp_path))
    rows = predictor.predict([*files[:2], *map(Image.open, files[2:])], adapt=adapt)
    assert [row["category"] for row in rows[:3]] == names and [row["novel"] for row in rows] == [False] * 3 + [True]
    assert predictor.predict(files[1])[0]["category"] == names[1] and predictor.predict([]) == []


def test_an_array_of_features_is_pointed_to_the_estimator_and_one_of_paths_is_read(discovered, names, tmp_path):
    predictor = taxoscope.load(discovered / "run")
    for features in (np.ones((5, 3)), np.ones(3), torch.ones(5, 3), [[1.0, 2.0]]):
        with pytest.raises(TaxoscopeError, match="CategoryDiscovery"):
            predictor.predict(features)
    assert predictor.predict(np.array([str(photo(tmp_path / "1.png", 77, 1))]))[0]["category"] == names[1]


def test_unreadable_images_and_wrong_paths(discovered, tmp_path):
    picture(tmp_path / "in/good.png", 0)
    (tmp_path / "in/bad.jpg").write_text("not an image")
    predictor = taxoscope.load(discovered / "run")
    for images, out, message in (("in", "out.csv", "bad.jpg"), ("none", "out.csv", "not exist"), ("in", "", "folder")):
        with pytest.raises(TaxoscopeError, match=message):
            predictor.write(tmp_path / images, tmp_path / out)
    predictor.write(tmp_path / "in", tmp_path / "out.csv", skip_bad=True)
    assert [table(tmp_path / name)[0]["path"] for name in ("out.csv", "out.skipped.csv")] == ["good.png", "bad.jpg"]


def test_an_unsure_leaf_gives_a_broader_node(discovered):
    edges = [("all", "pale"), ("pale", "a"), ("pale", "b"), ("all", "c")]
    description = load_model(discovered / "run/model.safetensors")[1]
    answerer = Answerer(description.model_copy(update={"categories": list("abc"), "taxonomy": edges}))
    scores = 0.1 * torch.tensor([[0.6, 0.3, 0.1], [0.3, 0.4, 0.3], [0.25, 0.3, 0.45]]).log()
    category, confidence, node, _ = answerer({"target": scores})
    assert category.tolist() == [0, 1, 2] and confidence.tolist() == pytest.approx([0.6, 0.4, 0.45])
    assert [answerer.tree.names[number] for number in node] == ["a", "pale", "all"]


def test_a_tree_head_gives_the_node(discovered):
    edges = [("all", "pale"), ("pale", "a"), ("all", "b")]
    changes = {
        "categories": ["a", "b", "new"],
        "known": ["a", "b"],
        "tree": edges,
        "taxonomy": [*edges, ("all", "new")],
    }
    description = load_model(discovered / "run/model.safetensors")[1]
    answerer = Answerer(description.model_copy(update=changes | {"method": GcdSettings(tree_head="conditional")}))
    nodes = torch.tensor([[1, 0.1, 0.9, 0.9], [1, 0.5, 0.5, 0.5], [1, 0.1, 0.9, 0.9]])  # all, b, pale, a
    _, _, node, _ = answerer({"target": torch.eye(3), "nodes": nodes})
    assert [answerer.tree.names[number] for number in node] == ["a", "all", "pale"]


def test_awkward_files_get_a_plain_ones_answer(discovered, names, tmp_path):
    plain = Image.open(photo(tmp_path / "plain.png", 77, 1, (48, 32)))
    (exif := Image.Exif())[0x0112] = 6
    (tmp_path / "in").mkdir()
    plain.rotate(90, expand=True).save(tmp_path / "in/turned.JPG", "PNG", exif=exif)
    plain.convert("CMYK").save(tmp_path / "in/scan.tif")
    plain.convert("RGBA").save(tmp_path / "in/h\u00e9ron 1.0.webp", lossless=True)
    (tmp_path / "in/._scan.tif").write_text("resource fork")
    predictor = taxoscope.load(discovered / "run")
    (expected,), rows = predictor.predict(plain), predictor.predict(tmp_path / "in")
    assert [row | {"path": "0", "duplicate_of": "", "id": expected["id"]} for row in rows] == [
        expected
    ] * 3 and expected["category"] == names[1]


@pytest.mark.parametrize("kind", ["discover", "tida", "taxogcd"])
def test_onnx_runtime_gives_the_same_answers_from_the_stated_preprocessing(kind, request, rank, vit_folder, tmp_path):
    import onnxruntime

    if kind == "tida":
        run = request.getfixturevalue("one_rank")
    elif kind == "discover":
        run = request.getfixturevalue("discovered") / "run"
    else:
        settings = {"model.backbone": str(vit_folder), "model.image_size": 32, "train.steps": 1, "train.batch_size": 4}
        (tmp_path / "tree.csv").write_text("parent,child\n" + "".join(f"mod{n % 2},{n}\n" for n in range(10)))
        settings |= {"split.taxonomy": str(tmp_path / "tree.csv"), "split.known_classes": 5, "train.precision": "fp32"}
        settings["augment.whole_frame"] = True
        run, digits = tmp_path / "run", request.getfixturevalue("digits")
        rank(taxoscope.train, "cifar100_hier_taxogcd", digits, run, overrides=settings | {"tracking.enabled": False})
    session = onnxruntime.InferenceSession(api.export(run, tmp_path / "model.onnx"))
    notes = session.get_modelmeta().custom_metadata_map
    steps, names = json.loads(notes["preprocessing"]), json.loads(notes["class_names"])

    images = [Image.open(picture(tmp_path / f"{tint}.png", 5, (48, 32), tint)) for tint in range(5)]
    half, resample = 16 * (steps["centre_crop"] or 1), Image.Resampling[steps["interpolation"].upper()]
    assert (steps["centre_crop"] is None) == (kind == "taxogcd")
    box = (24 - half, 16 - half, 24 + half, 16 + half) if steps["centre_crop"] else None
    pixels = np.stack([image.resize((steps["size"],) * 2, resample, box) for image in images])
    (probabilities,) = session.run(None, {"images": pixels.transpose(0, 3, 1, 2).astype(np.float32) / 255})
    rows = taxoscope.load(run).predict(images)
    assert [names[best] for best in probabilities.argmax(axis=1)] == [row["category"] for row in rows]
    assert probabilities.max(axis=1) == pytest.approx([row["confidence"] for row in rows], abs=2e-3)


def test_a_photo_like_no_category_is_not_sure(discovered, tmp_path):
    files = [photo(tmp_path / "heron.png", 77, 0), picture(tmp_path / "stray.png", 0, (32, 32), colour=[0, 110, 200])]
    usual, stray = taxoscope.load(discovered / "run").predict(files)
    assert usual["confidence"] > 0.9 > stray["confidence"]


def test_predict_shares_the_feature_cache_and_keeps_it_in_few_files(
    discovered, vit_folder, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("TAXOSCOPE_CACHE", str(tmp_path / "cache"))
    files = [photo(tmp_path / f"in/{number:02d}.png", number, number % 3) for number in range(41)]
    predictor = taxoscope.load(discovered / "run")
    rows = [predictor.predict(file)[0]["category"] for file in files[:40]]
    assert 0 < len(list(tmp_path.glob("cache/store/features-*/*"))) <= MOST_SMALL
    monkeypatch.setattr("taxoscope.trainer.device.hardware.has_bfloat16", lambda _: False)  # as the run was made
    taxoscope.embed(files, vit_folder, 32)
    assert "Embedding 1 images. 40 are already" in capsys.readouterr().err
    monkeypatch.setattr(Backbone, "forward", None)
    assert [row["category"] for row in predictor.predict(files)] == [*rows, rows[1]]


@pytest.mark.parametrize("fault", ["unusable", "full", "damaged"])
def test_predict_needs_no_sound_cache(discovered, tmp_path, monkeypatch, fault):
    def no_room(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setenv("TAXOSCOPE_CACHE", str(tmp_path / "cache"))
    file = photo(tmp_path / "1.png", 77, 1)
    expected = taxoscope.load(discovered / "run").predict(file)
    if fault == "damaged":
        (segment,) = tmp_path.glob("cache/store/features-*/*")
        segment.write_bytes(segment.read_bytes()[:-100] + bytes(100))
    else:
        monkeypatch.setenv("TAXOSCOPE_CACHE", str(file / "cache" if fault == "unusable" else tmp_path / "other"))
        monkeypatch.setattr("taxoscope.cache.replacing", no_room)
    assert taxoscope.load(discovered / "run").predict(file) == expected
