import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from forked import on_ranks
from helpers import assert_same_bits

from benchmarks.loss_terms import unweighted
from taxoscope.data.loading.loader import Batch, Rows
from taxoscope.data.loading.order import share
from taxoscope.data.split import Pools
from taxoscope.data.taxonomy import Taxonomy
from taxoscope.kernels.collectives import Ranks
from taxoscope.kernels.operators import TORCH
from taxoscope.methods.backbones.building import build_backbone
from taxoscope.methods.gcd import losses, network
from taxoscope.methods.gcd.method import Gcd
from taxoscope.methods.method import Context
from taxoscope.methods.settings import GcdSettings, ModelSettings

TREE = Taxonomy([("root", "x"), ("root", "c"), ("x", "a"), ("x", "b")])
LABELS = torch.tensor([0, 1, 2, 0, 1])
TAXO = {"tree_head": "conditional", "meta": "second_order", "inner_lr": 0.05, "cut_probability": 0.5}


def vit(name="test_vit"):
    torch.manual_seed(0)
    backbone = build_backbone(ModelSettings(backbone=name, image_size=32)).double()
    for parameter in backbone.parameters():  # away from the ones and zeros that would hide a mistake
        parameter.data = (parameter + 0.2 * torch.randn_like(parameter)).detach().contiguous()
    return backbone


def make(ranks=Ranks(), backbone="test_vit", blocks=1, **settings):  # noqa: B008
    pools = Pools(np.arange(5), np.arange(5, 11), np.array([*LABELS, *[-1] * 6]), ("a", "b", "c"), TREE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(network, "PROJECTOR", (16, 16, 8))
        method = Gcd(
            vit(backbone).cut(blocks), GcdSettings(**settings), Context(5, pools, 0, 100, 11, ranks, TORCH)
        ).double()
    for parameter in (
        [*method.final.learner.projector.parameters(), *method.final.tree_head.parameters()]
        if method.final.tree_head
        else []
    ):
        parameter.data.normal_(std=0.2)
    return method


def batch_for(ranks=Ranks()):  # noqa: B008
    generator, rows = torch.Generator().manual_seed(1), {}
    for pool, labels in (("labelled", LABELS), ("unlabelled", torch.full((6,), -1))):
        views = torch.rand(2, len(labels), 3, 32, 32, generator=generator).double()
        own = share(len(labels), ranks.index, ranks.count)
        rows[pool] = Rows(own, len(labels), torch.tensor(own), labels[own], views[:, own])
    return Batch(6, rows)


def trained(method):
    return [parameter for parameter in method.parameters() if parameter.requires_grad]


def gradient(method, ranks=Ranks()):  # noqa: B008
    found = torch.autograd.grad(method(batch_for(ranks)).terms.sum(), trained(method))
    return ranks.mean(torch.cat([part.flatten() for part in found]))


def test_simgcds_terms_match_their_definitions():
    method, batch, whole = make(entropy_weight=4, contrast_weight=0.5), batch_for(), vit()
    images = torch.cat([rows.views for rows in batch.rows.values()], dim=1)
    h = {(view, row): whole(images[view, row][None])[0] for view in range(2) for row in range(11)}
    z = {key: F.normalize(method.final.learner.projector(value), dim=0) for key, value in h.items()}
    s = {key: F.normalize(method.final.learner.prototypes) @ F.normalize(value, dim=0) for key, value in h.items()}
    labelled = [key for key in h if key[1] < 5]

    def pull(key, positive, among, temperature):
        total = sum((z[key] @ z[other] / temperature).exp() for other in among if other != key)
        return -((z[key] @ z[positive] / temperature).exp() / total).log()

    def mean(values):
        return torch.stack(list(values)).mean(0)

    teacher = 0.07 - 0.03 * 6 / 15  # step 6 of the 15 that stand for 30 epochs in 200
    average = mean((value / 0.1).softmax(0) for value in s.values())
    same = {key: [o for o in labelled if o != key and LABELS[o[1]] == LABELS[key[1]]] for key in labelled}
    expected = {
        "contrast": 0.5 * mean(pull((v, r), (1 - v, r), h, 1.0) for v, r in h),
        "distil": 0.65 * mean(-(s[1 - v, r] / teacher).softmax(0) @ (s[v, r] / 0.1).softmax(0).log() for v, r in h),
        "entropy": 0.65 * 4 * (math.log(5) + average @ average.log()),
        "supcon": 0.35 * mean(mean(pull(key, other, labelled, 0.07) for other in same[key]) for key in labelled),
        "label": 0.35 * mean(-(s[key] / 0.1).softmax(0)[LABELS[key[1]]].log() for key in labelled),
    }
    torch.testing.assert_close(dict(zip(method.term_names, method(batch).terms, strict=True)), expected)
    assert losses.teacher_temperature(0.9) == pytest.approx(0.04)


def test_the_comparison_with_public_logs_takes_the_weights_out_of_the_logged_terms():
    def logged(method):
        terms = zip(method.term_names, method(batch_for()).terms.tolist(), strict=True)
        return {f"loss_{name}": term for name, term in terms}

    weights = {"contrast_weight": 0.2, "distil_weight": 0.3, "entropy_weight": 4, "supcon_weight": 5, "label_weight": 7}
    weighted, plain = make(**weights), logged(make(**dict.fromkeys(weights, 1)))
    expected = {
        "cross_entropy": plain["loss_label"],
        "supcon": plain["loss_supcon"],
        "info_nce": plain["loss_contrast"],
        "distillation": plain["loss_distil"],
        "mean_entropy": math.log(5) - plain["loss_entropy"],
    }
    assert unweighted(logged(weighted), weighted.settings, 5) == pytest.approx(expected)


def test_the_outer_loss_is_taken_after_one_label_free_step_with_the_trunk_run_once():
    meta, plain, calls = make(**TAXO), make(**TAXO | {"meta": "none"}), []
    inner = make(
        **TAXO
        | {
            "meta": "none",
            "contrast_weight": 0.35,
            "supcon_weight": 0,
            "label_weight": 0,
            "node_weight": 0,
            "cut_weight": 0,
        }
    )
    inner(batch_for()).terms.sum().backward()
    for parameter, twin in zip(plain.parameters(), inner.parameters(), strict=True):
        if twin.grad is not None:
            parameter.data -= 0.05 * twin.grad
    meta.final.backbone.network.register_forward_hook(lambda _, x, y: calls.append(len(y)))
    torch.testing.assert_close(meta(batch_for()).terms, plain(batch_for()).terms)
    assert sum(calls) == 22 and meta.term_names[-2:] == ["node", "cut"]


@pytest.mark.parametrize(("backbone", "blocks"), [("test_vit", 1), ("test_vit", 2), ("test_convnext", 1)])
def test_the_meta_gradient_matches_finite_differences_and_first_order_does_not(monkeypatch, backbone, blocks):
    settings = TAXO | {"backbone": backbone, "blocks": blocks}
    method, distillation, teachers, replay = make(**settings), losses.distillation, [], []

    def with_the_teacher_held(cosines, temperature, *alone):
        """The outer loss's teacher is a constant by definition. The inner step does not use this function's value."""
        if not replay:
            teachers.append((cosines.detach() / temperature).softmax(2).flip(0))
            return distillation(cosines, temperature, *alone)
        return -(replay.pop(0) * (cosines / 0.1).log_softmax(2)).sum(2).mean()

    monkeypatch.setattr(losses, "distillation", with_the_teacher_held)
    exact, rough = gradient(method), gradient(make(**settings | {"meta": "first_order"}))
    start = torch.nn.utils.parameters_to_vector(trained(method)).detach()

    def loss_at(vector):
        replay.extend(teachers[:2])
        torch.nn.utils.vector_to_parameters(vector, trained(method))
        return method(batch_for()).terms.sum().item()

    for direction in (F.normalize(exact - rough, dim=0), F.normalize(torch.randn_like(start), dim=0)):
        slope = (loss_at(start + 1e-5 * direction) - loss_at(start - 1e-5 * direction)) / 2e-5
        assert (exact @ direction).item() == pytest.approx(slope, rel=1e-5)
    assert (exact - rough).norm() > 0.02 * exact.norm()


def test_recomputed_activations_give_the_same_meta_gradient():
    plain, sparing = make(blocks=2, **TAXO), make(blocks=2, **TAXO)
    sparing.final.backbone.checkpoint_activations()
    torch.testing.assert_close(gradient(sparing), gradient(plain))


def terms_and_gradient(ranks, settings):
    method = make(ranks, **settings)
    return ranks.mean(method(batch_for(ranks)).terms.detach()), gradient(method, ranks)


@pytest.mark.parametrize(("settings", "count"), [(TAXO, 2), (TAXO, 4), ({}, 3)])
def test_losses_and_gradients_are_the_same_on_uneven_ranks(settings, count):
    expected = terms_and_gradient(Ranks(), settings)
    torch.testing.assert_close(on_ranks(terms_and_gradient, count, settings), [expected] * count, rtol=1e-7, atol=1e-10)


@pytest.mark.parametrize(("backbone", "blocks"), [("test_vit", 1), ("test_vit", 2), ("test_resnet", 2)])
def test_adaptation_is_the_inner_step_and_leaves_the_model_alone(backbone, blocks):
    model, views = make(backbone=backbone, blocks=blocks, **TAXO).final, torch.rand(3, 6, 3, 32, 32).double()
    before = {name: tensor.numpy().copy() for name, tensor in model.state_dict().items()}
    with torch.no_grad():
        scores, once = model.adapted(views, None)
        _, twice = model.adapted(views, once)
    assert_same_bits(before, {name: tensor.numpy() for name, tensor in model.state_dict().items()})
    stepped = copy.deepcopy(model)
    for expected in (once, twice):
        tokens = stepped.backbone.trunk(views[1:].flatten(0, 1))
        _, z, cosines = (part.unflatten(0, (2, 6)) for part in stepped.learner(tokens))
        classifier = losses.distillation(cosines, 0.04, Ranks(), 6) + losses.entropy_gap(cosines, Ranks(), 6)
        stepped.zero_grad()
        (0.35 * losses.contrast(z, z, torch.arange(6), torch.arange(6), 1.0, Ranks()) + 0.65 * classifier).backward()
        torch.optim.SGD(trained(stepped), lr=0.05).step()
        torch.testing.assert_close(expected, stepped.weights())
        if expected is once:
            torch.testing.assert_close(scores, stepped(views[0]))
