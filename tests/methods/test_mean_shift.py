"""examples/mean_shift.py, and the parts of `taxoscope.extend` that it does not use."""

import ast
import copy
import shutil
import sys

import numpy as np
import pytest
import torch
from forked import Launch, on_ranks
from helpers import ROOT, checkpoint_tensors, losses, photo_folder, training_lines
from safetensors.numpy import load_file

import taxoscope
from taxoscope import TaxoscopeError, extend
from taxoscope.data.split import Pools
from taxoscope.methods.backbones.building import build_backbone
from taxoscope.methods.lookup import method_class
from taxoscope.methods.settings import ModelSettings

SMALL = "model.image_size=32 split.known_classes=3 train.steps=8 train.batch_size=12 train.precision=fp32 log.every=1"


@pytest.fixture
def here(tmp_path, monkeypatch):
    for name in ("mean_shift.py", "mean_shift.yaml"):
        shutil.copy(ROOT / "examples" / name, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield tmp_path
    sys.modules.pop("mean_shift", None)


def test_it_imports_public_names_only():
    tree = ast.parse((ROOT / "examples/mean_shift.py").read_text())
    imports = [ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    assert [line for line in imports if "taxoscope" in line] == ["from taxoscope import extend"]


def test_two_ranks_train_the_last_block_on_cached_views_as_one_does(here, vit_folder):
    data = taxoscope.pack(photo_folder(here / "in", classes=5, test=0, size=(32, 32)), here / "data")
    for count in (2, 1):
        words = ["train", "mean_shift.yaml", "--data", data, "--run", f"on{count}", f"model.backbone={vit_folder}"]
        with Launch(
            *words, *SMALL.split(), "tracking.enabled=false", count=count, prelude=f"os.chdir({str(here)!r})"
        ) as job:
            done = job.wait()
        assert done.returncode == 0, done.stdout + done.stderr
    assert "0.00 GB is new" in done.stderr
    two, one = here / "on2", here / "on1"
    assert len(losses(two)) == 8 and losses(two) == pytest.approx(losses(one), rel=1e-3)
    distances = [[line["method_shift_distance"] for line in training_lines(run)] for run in (two, one)]
    assert distances[0] == pytest.approx(distances[1], rel=1e-2) and min(distances[0]) > 0

    before, after = load_file(vit_folder / "model.safetensors"), load_file(two / "model.safetensors")
    assert (after["backbone.tail.block.mlp.fc1.weight"] != before["blocks.5.mlp.fc1.weight"]).any()
    assert (after["backbone.network.blocks.4.mlp.fc1.weight"] == before["blocks.4.mlp.fc1.weight"]).all()
    assert (after["centres"] != checkpoint_tensors(two, 8)["state.final.centres"]).any()  # `after_training` moved them.
    assert taxoscope.evaluate(two, trust_code=True)["all"] >= 80


def make():
    torch.manual_seed(0)
    kind = method_class("mean_shift:MeanShift")
    backbone = build_backbone(ModelSettings(backbone="test_vit", image_size=32)).cut(1)
    pools = Pools(np.arange(10), np.arange(10, 20), None, ("a", "b"))
    return kind(
        backbone, kind.Settings(name="x", neighbours=3), extend.Context(4, pools, 0, 1, 6, extend.Ranks(), None)
    )


def test_the_losses_are_the_papers(here):
    method, views, labels = make(), torch.rand(2, 6, 3, 32, 32) * torch.rand(2, 6, 3, 1, 1), torch.tensor([0, 1, 1])
    method.bank.copy_(torch.nn.functional.normalize(torch.randn(20, 64)))
    parts = zip(method.streams, views.split(3, dim=1), strict=True)
    outcome = method(extend.Batch(0, {pool: extend.Rows(range(3), 3, labels, labels, own) for pool, own in parts}))

    v, bank = method.final(views.flatten(0, 1))["features"].detach().double().numpy(), method.bank.double().numpy()
    z = np.array([0.5 * row + 0.5 * bank[np.argsort(bank @ row)[-4:-1]].mean(axis=0) for row in v])
    z /= np.linalg.norm(z, axis=1, keepdims=True)

    def pull(x, anchor, positive, among, temperature):
        others = [x[anchor] @ x[other] / temperature for other in among if other != anchor]
        return np.log(np.exp(others).sum()) - x[anchor] @ x[positive] / temperature

    known = {0: 0, 1: 1, 2: 1, 6: 0, 7: 1, 8: 1}
    shifted = np.mean([pull(z, row, (row + 6) % 12, range(12), 0.3) for row in range(12)])
    supcon = np.mean(
        [np.mean([pull(v, a, b, known, 0.07) for b in known if b != a and known[a] == known[b]]) for a in known]
    )
    assert outcome.terms.tolist() == pytest.approx([0.65 * shifted, 0.35 * supcon], rel=1e-4)


def test_a_copy_of_the_tail_is_a_teacher_that_shares_the_trunks_output(here):
    backbone, views = make().final.backbone, torch.rand(2, 3, 3, 32, 32)
    teacher, before = copy.deepcopy(backbone.tail).requires_grad_(False), backbone(views.flatten(0, 1))
    backbone.tail.block.mlp.fc2.weight.data.normal_()
    tokens = backbone.trunk(*views)
    torch.testing.assert_close(teacher(tokens), before)
    assert not torch.allclose(backbone.tail(tokens), before) and not tokens.requires_grad


def test_a_method_that_unfreezes_the_trunk_is_refused(here):
    with pytest.raises(TaxoscopeError, match="Set model.train_blocks=all"):
        make().requires_grad_(True).require_complete()


SCORES = torch.rand(2, 7, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def assigned(ranks):
    return extend.sinkhorn(SCORES[:, ranks.share(7)], ranks, 0.2, 4, prior=torch.tensor([1, 2, 4.0]).double())


def test_sinkhorn_spans_the_ranks_and_follows_its_prior():
    plan = np.exp(SCORES.numpy() / 0.2)
    for _ in range(4):
        plan *= [1, 2, 4] / plan.sum(axis=1, keepdims=True)
        plan /= plan.sum(axis=2, keepdims=True)
    np.testing.assert_allclose(torch.cat(on_ranks(assigned, 2), dim=1), plan)
    np.testing.assert_allclose(extend.sinkhorn(SCORES[0], extend.Ranks(), 0.2, 50).sum(dim=0), 7 / 3)


def test_distillation_takes_another_networks_targets():
    student, teacher = SCORES, SCORES.roll(1, dims=2)
    pairs = [((teacher[1 - view] / 0.05).softmax(1), student[view] / 0.1) for view in range(2)]
    expected = sum(torch.nn.functional.cross_entropy(logits, targets) for targets, logits in pairs) / 2
    torch.testing.assert_close(extend.distillation(student, 0.05, extend.Ranks(), 7, teacher), expected)
