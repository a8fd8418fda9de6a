"""The engine's updates against plain torch, on a small method whose tensors straddle ZeRO's partitions."""

import inspect
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from itertools import product

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from forked import FORKS, place
from torch import nn

from taxoscope import TaxoscopeError
from taxoscope.extend import Batch, Context, Method, Outcome, Ranks
from taxoscope.records.config import TrainSettings
from taxoscope.trainer import recipes
from taxoscope.trainer.schedule import learning_rate, warn_of_odd_rates

RATES = {"sgd": 0.2, "adamw": 0.02, "lars": 20.0}
SHARES = [0.5, 1, 0.8, 0.6, 0.4, 0.2]  # of that rate, at each step
ROWS, DECAY, MOMENTUM, CLIP = 6, 0.01, 0.8, 0.7


class Small(Method):
    """On three ranks, ZeRO cuts through `convolution`, pads two groups, and gives one rank all of `slow`."""

    def __init__(self, ranks):
        super().__init__(None, None, Context(5, None, 0, len(SHARES), ROWS, ranks, None))
        torch.manual_seed(0)
        self.convolution = nn.Conv2d(3, 8, 3).to(memory_format=torch.channels_last)
        self.wide, self.slow = nn.Linear(8, 21), nn.Parameter(torch.eye(3))
        self.prototypes = nn.Parameter(F.normalize(torch.randn(5, 21)))
        self.zeros, self.unused = nn.Parameter(torch.zeros(5, 21)), nn.Parameter(torch.ones(2, 2))

    def forward(self, batch):
        ranks, random = self.context.ranks, torch.Generator().manual_seed(batch.step)
        own = slice(ranks.index, None, ranks.count)
        images, labels = torch.randn(ROWS, 3, 3, 3, generator=random)[own], (torch.arange(ROWS) % 5)[own]
        features = self.wide(self.convolution(images @ self.slow).flatten(1).tanh())
        loss = F.cross_entropy(features @ (self.prototypes + self.zeros).T, labels)
        weight = 0.1 if batch.step % 2 else 1  # so that only some steps are clipped
        return Outcome(weight * loss[None], features.detach(), labels)

    def rate_share(self, parameter):
        return 0.5 if parameter == "slow" else 0.01 if parameter.endswith("bias") else 1

    def unit_rows(self):
        return [self.prototypes]


class PlainLars(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                update = weight.grad + group["weight_decay"] * weight
                if weight.dim() > 1 and weight.norm() > 0 and update.norm() > 0:
                    update *= 0.001 * weight.norm() / update.norm()
                state = self.state[weight]
                state["momentum_buffer"] = MOMENTUM * state.get("momentum_buffer", 0) + update
                weight -= group["lr"] * state["momentum_buffer"]


def as_arrays(tensors):
    return {name: tensor.detach().numpy().copy() for name, tensor in tensors}


def plain_steps(optimizer, clip):
    """The weights and the optimiser's state after all steps, one tensor at a time and with no DeepSpeed."""
    method, norms = Small(Ranks()), []
    named = dict(method.named_parameters())
    groups = [{"params": [p], "weight_decay": DECAY * (p.dim() > 1)} for p in named.values()]
    rule = {
        "sgd": lambda: torch.optim.SGD(groups, momentum=MOMENTUM),
        "adamw": lambda: torch.optim.AdamW(groups, betas=(MOMENTUM, 0.999)),
        "lars": lambda: PlainLars(groups, {}),
    }[optimizer]()
    for step, share in enumerate(SHARES):
        loss = method(Batch(step, {})).terms.sum()
        gradients = torch.autograd.grad(loss, list(named.values()), materialize_grads=True)
        for (name, weight), gradient, group in zip(named.items(), gradients, rule.param_groups, strict=True):
            weight.grad, group["lr"] = gradient.clone(), RATES[optimizer] * share * method.rate_share(name)
        norms.append(torch.nn.utils.clip_grad_norm_(method.parameters(), clip or float("inf")))
        rule.step()
        method.prototypes.data = F.normalize(method.prototypes.data)
    assert min(norms) < CLIP < max(norms)
    kinds = {"momentum_buffer": "momentum", "exp_avg": "momentum", "exp_avg_sq": "variance"}
    state = {f"{kinds[k]}.{name}": x for name, p in named.items() for k, x in rule.state[p].items() if k in kinds}
    return as_arrays((named | state).items())


def make_engine(optimizer, stage, clip=None, saved=None, done=0):
    from taxoscope.trainer.engine import Engine

    method = Small(Ranks(dist.get_rank(), dist.get_world_size()))
    state = {name: torch.from_numpy(array) for name, array in (saved or {}).items()}
    if saved:
        method.load_state_dict({name: state.pop(name) for name in method.state_dict()})
    settings = {"momentum": MOMENTUM, "weight_decay": DECAY, "decay_vectors": False}
    train = TrainSettings(optimizer=optimizer, zero_stage=stage, clip_norm=clip, **settings)
    return method, Engine(method, train, state, done)


def engine_steps(optimizer, stage, clip, saved=None, done=0):
    """What a checkpoint would hold after each step."""
    method, engine = make_engine(optimizer, stage, clip, saved, done)
    found = {}
    for step in range(done, len(SHARES)):
        engine.step(Batch(step, {}), RATES[optimizer] * SHARES[step])
        found[step + 1] = as_arrays([*method.named_parameters(), *engine.state()])
    return found


def join(rank, count, file):
    os.environ.update(place(rank, count), MASTER_PORT="0")
    dist.init_process_group("gloo", f"file://{file}", rank=rank, world_size=count)


@pytest.fixture(scope="module")
def on_ranks(tmp_path_factory):
    """Calls a function on each of two or three ranks, and returns their results."""
    folder = tmp_path_factory.mktemp("stores")
    with ExitStack() as stack:
        pools = {
            count: [
                stack.enter_context(ProcessPoolExecutor(1, FORKS, join, (rank, count, folder / str(count))))
                for rank in range(count)
            ]
            for count in (2, 3)
        }

        def call(count, function, *arguments):
            return [done.result() for done in [pool.submit(function, *arguments) for pool in pools[count]]]

        yield call
        for pool in pools[2] + pools[3]:
            pool.submit(os._exit, 0)


def assert_close(found, expected):
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, rtol=0, atol=1e-4 * np.abs(array).max(), err_msg=name)


@pytest.mark.parametrize(
    ("optimizer", "stage", "clip"), [*product(RATES, range(3), [CLIP]), ("adamw", 1, None), ("lars", 0, None)]
)
def test_steps_are_plain_torchs_and_resume_on_any_ranks_and_stage(on_ranks, optimizer, stage, clip):
    expected, unbroken = plain_steps(optimizer, clip), on_ranks(3, engine_steps, optimizer, stage, clip)
    for steps in unbroken:
        assert_close(steps[6], expected)
    saved = unbroken[0][3]
    np.testing.assert_equal(on_ranks(3, engine_steps, optimizer, stage, clip, saved, 3)[2][6], unbroken[0][6])
    assert_close(on_ranks(2, engine_steps, optimizer, (stage + 1) % 3, clip, saved, 3)[1][6], expected)


def held_weights(stage):
    """Each group's weights, with the part of them that DeepSpeed gave this rank's optimiser."""
    partitions = make_engine("sgd", stage)[1]._partitions
    return [(part.group.weights.detach().numpy(), part.held.detach().numpy()) for part in partitions]


@pytest.mark.parametrize("stage", [1, 2])
def test_deepspeed_still_pads_a_group_at_its_end_and_deals_equal_parts_in_rank_order(on_ranks, stage):
    """`engine.Partition` rests on this."""
    paddings = []
    for group in zip(*on_ranks(3, held_weights, stage), strict=True):
        whole, joined = group[0][0], np.stack([held for _, held in group]).ravel()
        paddings.append(len(joined) - len(whole))
        np.testing.assert_equal(joined, np.pad(whole, (0, paddings[-1])))
    assert max(paddings) > 0


def shared_memory_operator():
    make_engine("sgd", 0)
    from deepspeed.comm.torch import TorchBackend, build_shm_op
    from deepspeed.ops.op_builder.cpu import ShareMemCommBuilder

    sources = inspect.getsource(TorchBackend.__init__), inspect.getsource(build_shm_op)
    return ShareMemCommBuilder.NAME, *sources, build_shm_op()


def test_deepspeed_still_asks_its_private_compatible_ops_table_before_compiling(on_ranks):
    """`engine._skip_its_operators` rests on this."""
    name, backend, builder, built = on_ranks(2, shared_memory_operator)[0]
    assert "build_shm_op()" in backend and "deepspeed.ops.__compatible_ops__" in builder
    assert (name, built) == ("deepspeed_shm_comm", None)


@pytest.mark.parametrize(
    ("override", "message"),
    [("train.optimizer=adam", "'sgd', 'adamw' or 'lars'"), ("train.clip_norm=0", "train.clip_norm=0 is not allowed")],
)
def test_a_wrong_optimiser_setting_is_named(override, message):
    with pytest.raises(TaxoscopeError, match=message):
        recipes.load("digits_tida", [override])


def test_the_rate_never_exceeds_its_peak():
    train = recipes.load("cifar100_tida", ["train.lr=3e-4", "train.steps=50"]).train
    assert {learning_rate(step, train) for step in range(50)} == {3e-4}


def test_rates_left_over_from_sgd_are_pointed_out(capsys):
    def said(*overrides):
        warn_of_odd_rates(recipes.load("cifar100_tida", overrides).train)
        return capsys.readouterr().err

    assert "train.lr=0.5 is high for AdamW" in said("train.optimizer=adamw")
    assert "train.min_lr=0.001 is above train.lr=0.0003" in said("train.optimizer=adamw", "train.lr=3e-4")
    assert said("train.optimizer=adamw", "train.lr=3e-4", "train.min_lr=0", "train.clip_norm=null") == said() == ""
