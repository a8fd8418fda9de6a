"""The papers' equations in float64, written plainly and with no code from the package."""

import torch


def unit(x):
    return x.double() / x.double().norm(dim=-1, keepdim=True)


def affinity(features, prototypes, sizes, aligned):
    levels = unit(prototypes).split(sizes)
    cosines = [unit(z) @ level.T for z, level in zip(features, levels, strict=True)]
    carried = [s @ (level @ levels[0].T) for s, level in zip(cosines[1:], levels[1:], strict=True)]
    return torch.cat(cosines + carried * aligned, dim=1)


def sinkhorn(scores, prior, epsilon=0.05, iterations=3):
    plan = torch.exp((scores.double() - scores.max()) / epsilon)
    for _ in range(iterations):
        plan = plan / plan.sum(0) * prior / prior.sum()
        plan = plan / plan.sum(1, keepdim=True) / len(scores)
    return plan / plan.sum(1, keepdim=True)


def cross_entropy(logits, targets, temperatures):
    scaled = logits.double() / temperatures.double()[..., None]
    return -(targets.double() * (scaled - scaled.exp().sum(-1, keepdim=True).log())).sum(-1)
