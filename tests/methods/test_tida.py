import copy

import equations
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from forked import on_ranks
from scipy import stats

from taxoscope import TaxoscopeError
from taxoscope.data.loading.loader import Batch, Rows
from taxoscope.data.loading.order import share
from taxoscope.data.split import Pools
from taxoscope.kernels.collectives import Ranks
from taxoscope.kernels.operators import TORCH
from taxoscope.methods.backbones.building import build_backbone
from taxoscope.methods.method import Context
from taxoscope.methods.settings import ModelSettings, Setup, TidaSettings
from taxoscope.methods.tida import heads
from taxoscope.methods.tida.method import Tida
from taxoscope.methods.tida.targets import class_prior, draw_mixing
from taxoscope.trainer import recipes

CLASSES, KNOWN, B, STEP = 6, 3, 12, 5
LABELS = np.array([0] * 6 + [1] * 4 + [2] * 2 + [-1] * 48)
EACH_PASS = {"level_mlp": True, "pool_passes": False}


def make(backbone="small_cnn", size=8, batch=B, ranks=Ranks(), **settings):  # noqa: B008
    torch.manual_seed(0)
    pools = Pools(np.arange(12), np.arange(12, 60), LABELS, ("a", "b", "c"))
    context = Context(CLASSES, pools, 7, 100, batch, ranks, TORCH)
    settings = TidaSettings(**{"coarse": 0.5, "level_mlp": False} | settings)
    method = Tida(build_backbone(ModelSettings(backbone=backbone, image_size=size)), settings, context).double()
    method.temperatures[12:] = torch.linspace(0.1, 1, 48)
    return method


def batch_for(method, size=8):
    rows, count, ranks = {}, method.context.batch_size, method.context.ranks
    own = share(count, ranks.index, ranks.count)
    wrap = torch.arange(own.start, own.stop + 1) % count
    for pool, first in (("labelled", 0), ("unlabelled", 20)):
        shape = len(method.streams[pool].views), count, 3
        views = (torch.rand(*shape, size, size) * torch.rand(*shape, 1, 1)).double()
        ids = first + wrap
        rows[pool] = Rows(own, count, ids, torch.tensor(LABELS)[ids], views[:, wrap])
    return Batch(STEP, rows)


def transcription(method, batch):
    """One step of METHODS' list, image by image, but for the MLPs: torch's own layers take one pass at a time."""
    settings, net, count = method.settings, method.live, method.context.batch_size
    labelled, unlabelled = batch.rows["labelled"], batch.rows["unlabelled"]
    prototypes = dict(zip(net.levels, equations.unit(net.prototypes).split(net.sizes), strict=True))

    def one_pass(images):
        z = equations.unit(torch.cat([net.backbone(image[None]) for image in images]))
        features = {"target": z} | {level: equations.unit(neck(z)) for level, neck in net.necks.items()}
        return {level: features[level] @ prototypes[level].T for level in net.levels}

    def one_hot(row):
        return F.one_hot(row.argmax(), len(row)).double()

    images = [labelled.views[0, :count], unlabelled.views[0, :count], unlabelled.views[1, :count]]
    targets, strong_targets, hardened = {}, {}, 0
    with torch.no_grad():
        weak = [one_pass(view) for view in images]
        for level, size in zip(net.levels, net.sizes, strict=True):
            own, first, second = (cosines[level] for cosines in weak)
            prior = torch.ones(size).double()
            if level == "target" and settings.prior == "depleted":
                prior = torch.tensor([6.0, 6, 6, 10, 10, 10])  # ten images a class, less a known one's four labels
            swapped = [equations.sinkhorn(second, prior), equations.sinkhorn(first, prior)]
            if level == "target":
                for row in (row for view in swapped for row in view if row[KNOWN:].max() >= 0.5):
                    row[:], hardened = one_hot(row), hardened + 1
                targets[level] = [F.one_hot(labelled.labels, size).double(), *swapped]
            else:
                targets[level] = [[one_hot(row) for row in view] for view in (own, *swapped)]
            strong_targets[level] = (swapped[0] + swapped[1]) / 2
    assert count < B or 0 < hardened < 2 * B

    own_temperatures = method.temperatures[unlabelled.ids]
    temperatures = [torch.full((count,), 0.1).double(), own_temperatures, own_temperatures]
    weight, rows = draw_mixing(7, STEP, range(count), settings.mixup)
    terms = dict.fromkeys(method.term_names, 0)

    def mixed(table, pair):
        (view, place), (other_view, other_place) = (divmod(row, count + 1) for row in pair)
        return weight * table[view][place] + (1 - weight) * table[other_view][other_place % count]

    for pairs in rows[:, : 3 * count].T.reshape(3, count, 2):
        for level, cosines in one_pass([mixed(images, pair) for pair in pairs]).items():
            for s, pair in zip(cosines, pairs, strict=True):
                heat = mixed(temperatures, pair)
                loss = equations.cross_entropy(s, mixed(targets[level], pair), heat)
                terms[f"discovery_{level}"] += loss / (3 * count)
                if level != "target" and getattr(settings, f"align_{level}"):
                    carried = s @ (prototypes[level] @ prototypes["target"].T)
                    loss = equations.cross_entropy(carried, mixed(targets["target"], pair), heat)
                    terms[f"alignment_{level}"] += loss / (3 * count)
    if settings.strong_weight:
        for level, cosines in one_pass(unlabelled.views[2, :count]).items():
            loss = equations.cross_entropy(cosines, strong_targets[level], own_temperatures[:count])
            terms[f"strong_{level}"] = 0.33 * loss.mean()
    return torch.stack(list(terms.values()))


@pytest.mark.parametrize(
    ("settings", "terms", "chunk"),
    [
        ({}, 8, 2**24),
        ({}, 8, 200),
        ({"align_fine": False, "prior": "uniform", "mixup": 0}, 7, 2**24),
        ({"coarse": 0}, 5, 2**24),
        ({"coarse": 0, "fine": 0, "strong_weight": 0}, 1, 2**24),
    ],
)
def test_every_loss_and_its_gradient_match_the_equations(monkeypatch, settings, terms, chunk):
    monkeypatch.setitem(heads.CHUNK_LOGITS, "cpu", chunk)
    method = make(**settings)
    for level in method.live.necks:  # without the real MLP's batch normalisation, which has its own tests
        method.live.necks[level] = torch.nn.Linear(128, 128).double()
    batch = batch_for(method)
    got, expected = method(batch).terms, transcription(method, batch)
    assert len(got) == terms
    torch.testing.assert_close(got, expected, rtol=1e-6, atol=0)
    parameters = list(method.live.parameters())
    torch.testing.assert_close(
        torch.autograd.grad(got.sum(), parameters),
        torch.autograd.grad(expected.sum(), parameters),
        rtol=1e-4,
        atol=1e-6,
    )


def step_of(method, terms):
    """The terms and the gradient as the engine averages them, and the statistics that the MLPs keep."""
    ranks, parameters = method.context.ranks, dict(method.live.named_parameters())
    gradients = torch.autograd.grad(terms.sum(), list(parameters.values()))
    averaged = {"terms": terms.detach()} | dict(zip(parameters, gradients, strict=True))
    return {name: ranks.mean(part) for name, part in averaged.items()} | dict(method.live.necks.named_buffers())


def assert_is_the_authors_step(got, **settings):
    method = make(**EACH_PASS, **settings)
    torch.testing.assert_close(got, step_of(method, transcription(method, batch_for(method))), rtol=1e-5, atol=1e-6)


def each_pass_step(**settings):
    method = make(**EACH_PASS, **settings)
    return step_of(method, method(batch_for(method)).terms)


@pytest.mark.parametrize(("settings", "passes"), [({}, 7), ({"coarse": 0, "strong_weight": 0}, 6)])
def test_the_mlps_normalise_each_pass_alone(settings, passes):
    assert_is_the_authors_step(got := each_pass_step(**settings), **settings)
    assert got["fine.4.num_batches_tracked"] == passes


def steps_on(ranks):
    return {batch: each_pass_step(batch=batch, ranks=ranks) for batch in (B, 3, 7)}


@pytest.mark.parametrize("count", [2, 3])
def test_ranks_normalise_over_the_global_batch_even_if_one_has_a_single_row(count):
    for steps in on_ranks(steps_on, count):
        for batch, got in steps.items():
            assert_is_the_authors_step(got, batch=batch)


def steps_with_priors(ranks):
    methods = [
        make(batch=11, ranks=ranks, **EACH_PASS, **prior) for prior in ({"imbalance": 4}, {"prior": "estimated"})
    ]
    return [step_of(m, m(batch_for(m)).terms) | {"prior": m.log_prior} for m in methods]


def test_priors_that_follow_the_data_span_the_global_batch():
    torch.testing.assert_close(on_ranks(steps_with_priors, 3), [steps_with_priors(Ranks())] * 3, rtol=1e-6, atol=1e-7)


def test_a_global_batch_of_one_is_refused_only_where_it_would_be_normalised_alone():
    setup = Setup(CLASSES, KNOWN, 48, True, False, batch_size=1, ranks=1)
    with pytest.raises(TaxoscopeError, match=r"Raise train\.batch_size"):
        TidaSettings(**EACH_PASS).checked(setup)
    for change in ({"pool_passes": True}, {"level_mlp": False}, {"coarse": 0, "fine": 0}):
        TidaSettings(**EACH_PASS | change).checked(setup)


def test_mixup_is_a_permutation_with_a_beta_weight_and_mixed_sources():
    first, second = draw_mixing(0, 3, range(B), 0.75).rows[:, : 3 * B]
    every_row = sorted((view, place) for view in range(3) for place in range(B))
    for rows in (first, second):
        assert sorted((row // (B + 1), row % (B + 1) % B) for row in rows) == every_row
    assert all(np.bincount(batch // (B + 1)).tolist() == [4, 4, 4] for batch in first.reshape(3, B))
    weights = [draw_mixing(0, step, range(1), 0.75).weight for step in range(1500)]
    assert stats.kstest(weights, stats.beta(0.75, 0.75).cdf).pvalue > 0.01


def test_an_imbalanced_prior_gives_the_largest_share_to_the_fullest_prototype():
    prior = class_prior(torch.tensor([0.0, 5, 0]), 70, torch.tensor([[0.2, 0.9, 0.5]]), imbalance=4)
    assert prior.tolist() == [pytest.approx([10, 35, 20])]
    method = make(imbalance=4)
    batch = batch_for(method)
    assert not torch.allclose(method(batch).terms, make()(batch).terms)


def test_the_average_covers_batch_norm_statistics_and_forgets_the_start_quickly():
    method = make(level_mlp=True)
    for step, decay in ((0, 0.1), (90, 0.91), (10**6, 0.999)):
        method(batch_for(method))
        method.live.prototypes.data += 1
        before = copy.deepcopy(method.final.state_dict())
        method.after_step(step)
        for name in ("prototypes", "necks.fine.1.running_mean"):
            expected = decay * before[name] + (1 - decay) * method.live.state_dict()[name]
            torch.testing.assert_close(method.final.state_dict()[name], expected)
            assert not torch.equal(expected, before[name])
    assert not method.train().final.training


def test_a_sweep_sets_temperatures_from_the_spread_between_views():
    method = make()
    views = (torch.rand(10, 48, 3, 8, 8) * torch.linspace(0, 1, 48).view(48, 1, 1, 1)).double()
    method.sweep(lambda ids, kinds: [(ids[:20], views[: len(kinds), :20]), (ids[20:], views[: len(kinds), 20:])])
    spreads = []
    for image in views.unbind(1):
        probabilities = method.final(image)["target"].softmax(1).numpy()
        spreads.append(probabilities[:, probabilities.mean(0).argmax()].std(ddof=1))
    expected = [0.1] * 12 + np.clip(np.array(spreads) / max(spreads), 0.1, 1).tolist()
    assert method.temperatures.tolist() == pytest.approx(expected)


def test_a_batch_smaller_than_the_prototypes_warns_and_stays_finite(capsys):
    method = make(batch=1, level_mlp=True, pool_passes=True)
    assert "smaller than the 12 prototypes" in capsys.readouterr().err
    assert method(batch_for(method)).terms.isfinite().all()


def test_batch_norm_sees_seven_batches_of_the_stated_size():
    method, passes = make("test_resnet", 32, **EACH_PASS), []
    method.live.backbone.register_forward_hook(lambda _, x, y: passes.append((len(y), y.requires_grad)))
    method(batch_for(method, 32))
    assert passes == [(B, False)] * 3 + [(B, True)] * 4


@pytest.mark.parametrize("name", [name for name in recipes.names() if name.endswith(("_tida", "_trssl"))])
def test_the_recipes_normalise_and_start_as_the_authors_do(name):
    config = recipes.load(name)
    assert (config.method.pool_passes, config.model.zero_init_last) == (False, False)


@pytest.mark.parametrize(("backbone", "zeros"), [("resnet18", 8), ("resnet26", 8), ("test_vit", 0)])
def test_starting_the_last_norms_at_one_changes_nothing_else(backbone, zeros):
    def built(zero):
        torch.manual_seed(0)
        return build_backbone(ModelSettings(backbone=backbone, image_size=32, zero_init_last=zero))

    timms, ours = built(True), built(False)
    changed = [name for name, p in ours.named_parameters() if not torch.equal(p, timms.get_parameter(name))]
    assert len(changed) == zeros and all((ours.get_parameter(name) == 1).all() for name in changed)
    assert repr(ours.architecture) == repr(timms.architecture)  # feature caches are named after it
