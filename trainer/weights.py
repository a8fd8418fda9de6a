"""The trained weights as a few flat tensors, so that a step handles them in a few operators however many they are."""

from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate

import torch
from torch import Tensor, nn

from ..methods.backbones.building import Backbone

Kind = tuple[float, float]  # a parameter's weight decay, and its share of the learning rate
_ALIGNMENT = 64  # values: cuDNN's and cuBLAS's fastest kernels want each weight to start on such a boundary


class FlatGroup:
    """Parameters that the optimiser treats alike, end to end in `weights`. Each keeps its own strides."""

    def __init__(self, members: Mapping[str, nn.Parameter]) -> None:
        self._members = members
        self._sizes = [-(-member.numel() // _ALIGNMENT) * _ALIGNMENT for member in members.values()]
        self.weights = nn.Parameter(next(iter(members.values())).new_zeros(sum(self._sizes)))
        self.fill(self.weights.data, members)
        self.gradient = torch.zeros_like(self.weights)

    def parts(self, flat: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Each member's view of a tensor that is laid out as `weights` is."""
        for (name, member), part in zip(self._members.items(), flat.split(self._sizes), strict=True):
            yield name, part.as_strided(member.shape, member.stride())

    def matrices(self) -> list[slice]:
        """Where the members of two dimensions or more lie."""
        places = zip(accumulate([0, *self._sizes[:-1]]), self._members.values(), strict=True)
        return [slice(start, start + member.numel()) for start, member in places if member.dim() > 1 and member.numel()]

    @torch.no_grad()
    def fill(self, flat: Tensor, values: Mapping[str, Tensor], prefix: str = "") -> Tensor:
        for name, part in self.parts(flat):
            part.copy_(values[prefix + name])
        return flat

    def adopt(self) -> None:
        """Make the members views of `weights`, once that has its final place in memory."""
        for name, part in self.parts(self.weights.data):
            self._members[name].data = part


def _autocast_weights(method: nn.Module) -> Iterator[str]:
    """The names of those that autocast would turn into bfloat16 at every pass."""
    for prefix, backbone in method.named_modules():
        if isinstance(backbone, Backbone) and backbone.mixed_precision:
            for place, layer in backbone.network.named_modules(prefix=f"{prefix}.network".lstrip(".")):
                if type(layer) in (nn.Conv2d, nn.Linear):  # a subclass may compute with its weight first
                    yield from (name for name, _ in layer.named_parameters(place, recurse=False))


class FlatWeights(nn.Module):
    """What the engine reduces and updates. Parameters of one `kind` share a group."""

    def __init__(self, method: nn.Module, kind: Callable[[str, Tensor], Kind]) -> None:
        super().__init__()
        trained = {name: p for name, p in method.named_parameters() if p.requires_grad}
        kinds: dict[Kind, dict[str, nn.Parameter]] = {}
        for name, parameter in trained.items():
            kinds.setdefault(kind(name, parameter), {})[name] = parameter
        self.groups = {key: FlatGroup(members) for key, members in kinds.items()}
        self.flat = nn.ParameterList(group.weights for group in self.groups.values())

        cast = {name: trained[name] for name in _autocast_weights(method) if name in trained}
        self._originals: list[Tensor] = list(cast.values())
        self._copies = {name: torch.empty_like(p, dtype=torch.bfloat16).requires_grad_() for name, p in cast.items()}
        places = {name: part for group in self.groups.values() for name, part in group.parts(group.gradient)}
        uncast = [name for name in trained if name not in cast]
        self._leaves = [*self._copies.values(), *(trained[name] for name in uncast)]
        self._gradients = [places[name] for name in (*cast, *uncast)]

    @torch.no_grad()
    def cast(self) -> dict[str, Tensor]:
        """Fresh bfloat16 copies, always at one address, that stand in for a backbone's weights in a step's passes."""
        if self._copies:
            torch._foreach_copy_(list(self._copies.values()), self._originals)
        return self._copies

    def forward(self, loss: Tensor) -> Tensor:
        """Differentiate `loss`, and return a linear function of the flat weights that has the same gradient."""
        found = torch.autograd.grad(loss, self._leaves, materialize_grads=True)
        for one_type in (slice(len(self._copies)), slice(len(self._copies), None)):  # mixed, they go one at a time
            if found[one_type]:
                torch._foreach_copy_(self._gradients[one_type], found[one_type])
        return torch.stack([group.weights.dot(group.gradient) for group in self.groups.values()]).sum()

    def clip_gradient(self, largest: float) -> None:
        """Scale it down to the norm `largest`, if it is longer. The host does not wait for the device."""
        gradients = [weights.grad for weights in self.flat]
        torch._foreach_mul_(gradients, (largest / (nn.utils.get_total_norm(gradients) + 1e-6)).clamp(max=1))
