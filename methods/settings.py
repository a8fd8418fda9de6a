"""The `model` and `method` sections of the configuration."""

from typing import Annotated, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from ..errors import TaxoscopeError
from ..settings import Section, Share


class ModelSettings(Section):
    backbone: str = Field(default="resnet18", min_length=1)
    """A timm name, a Hugging Face id or a local folder."""
    image_size: int = Field(default=224, ge=4, le=2048)
    """The side of the network's input, in pixels."""
    pretrained: bool | None = None
    """Load weights. Default: yes for a hub id, a folder or a timm name with a tag, as in `resnet18.a1_in1k`."""
    train_blocks: PositiveInt | Literal["all"] | None = None
    """How many of the last blocks, or a ConvNet's stages, learn. Default: 1 if pretrained, and otherwise `all`."""
    stem: Literal["standard", "3x3", "3x3_pooled"] = "standard"
    """The first layer of a ResNet trained from scratch. The 3x3 forms have stride 1, for small images."""
    widths: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt] | None = None
    """Channels in the four stages of a ResNet trained from scratch, to make a smaller one."""
    zero_init_last: bool = False
    """From scratch, start each residual block's last normalisation weight at 0, as timm does, and not at 1."""
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    """Subtracted from each channel. Pretrained weights bring their own."""
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.229, 0.224, 0.225)
    """Divides each channel. Pretrained weights bring their own."""

    @field_validator("train_blocks", mode="before")
    @classmethod
    def _count_or_all(cls, given: object) -> object:
        if isinstance(given, bool) or not (given in (None, "all") or (str(given).isdecimal() and int(str(given)))):
            raise ValueError("give a whole number from 1, or all")
        return given


class Setup(NamedTuple):
    """What is known of a run before torch is imported."""

    classes: int | Literal["auto"]
    known: int  # classes
    unlabelled: int  # images
    labels_hidden: bool  # the data is fully labelled, and the split hides some labels
    has_tree: bool
    batch_size: int
    ranks: int


class MethodSettings(Section):
    """The `method` section. A method's own keys are the fields of its subclass."""

    name: str
    fewest_classes: ClassVar[int] = 2
    needs_guide: ClassVar[bool] = False  # whether it starts from a clustering of the images, as `Context.guide`

    def checked(self, setup: Setup) -> Self:
        """These settings, adjusted to the data if they need that. Raises `TaxoscopeError` if they do not suit it."""
        return self

    def cached_views(self) -> int:
        """The views of each image for which the frozen backbone's output is stored, and stands in for the image."""
        return 0

    def trains_backbone(self) -> bool:
        """Whether any of the backbone learns, so that `model.train_blocks` applies."""
        return True

    def has_tree_head(self) -> bool:
        """Whether the classifier's own `nodes` say how specific an answer is."""
        return False


class CacheSettings(MethodSettings):
    """The settings of a method whose views may be the frozen trunk's cached output, in place of images."""

    cache_views: int = Field(default=0, ge=0, le=64)
    """Store the frozen trunk's output for this many fixed views of each image."""

    def cached_views(self) -> int:
        return self.cache_views


class PretrainedSettings(CacheSettings):
    """How TIDA and the GCD methods treat a pretrained backbone."""

    backbone_rate: Share = 0.03
    """The share of `train.lr` that pretrained weights get. The papers' recipes use 1, and 0.03 suits a short run."""
    initialise: Literal["data", "random"] = "data"
    """The papers' recipes start the prototypes at `random`. `data`, which suits a short run, uses k-means."""
    cache_views: int = Field(default=0, ge=0, le=64)
    """Store the frozen trunk's output for this many fixed views of each image: 0, or 2 and more."""

    @field_validator("cache_views")
    @classmethod
    def _two_views(cls, count: int) -> int:
        if count == 1:
            raise ValueError("a step compares two views, so give 0, or 2 and more")
        return count


class TidaSettings(PretrainedSettings):
    name: Literal["tida"] = "tida"
    coarse: float = Field(default=0.2, ge=0, le=1)
    """Coarse prototypes per class, the paper's alpha. 0 removes the level."""
    fine: float = Field(default=2.0, ge=0, le=100)
    """Fine prototypes per class, the paper's beta. 0 removes the level."""
    level_mlp: bool = True
    """The coarse and fine levels each read their own MLP of the feature, which has batch normalisation."""
    pool_passes: bool = False
    """Those MLPs normalise a rank's passes together. The authors' way is each pass alone, over the global batch."""
    align_coarse: bool = True
    """Align the coarse level with the target level."""
    align_fine: bool = True
    """Align the fine level. The authors' release loses this term."""
    strong_weight: float = Field(default=0.33, ge=0)
    """Weight of the strong view's losses. 0 removes the view."""
    mixup: float = Field(default=0.75, ge=0)
    """Both parameters of the Beta distribution behind mixup. 0 removes mixup."""
    harden: float = Field(default=0.5, gt=0, le=1)
    """A target with this much on one novel class becomes one-hot."""
    temperature: float = Field(default=0.1, gt=0, le=1)
    """Of labelled images, and the lowest of unlabelled ones."""
    sweep_every: int = Field(default=1024, ge=0)
    """Steps between sweeps that set each unlabelled image's temperature. 0 makes none."""
    sweep_views: int = Field(default=10, ge=2)
    """Weak views of each image in a sweep."""
    sinkhorn_epsilon: PositiveFloat = 0.05
    """Sinkhorn's temperature."""
    sinkhorn_iterations: PositiveInt = 3
    """Rounds of scaling the prototypes' totals and then the images'."""
    prior: Literal["depleted", "uniform", "estimated"] = "depleted"
    """`depleted` expects fewer unlabelled images of known classes, if labels were hidden. `estimated` suits tails."""
    imbalance: Annotated[float, Field(ge=1)] = 1.0
    """The expected ratio of the largest class to the smallest."""
    ema_decay: Share = 0.999
    """Of the averaged weights that are evaluated. Early steps use (1 + step) / (10 + step) if that is less."""

    def normalises_each_pass(self) -> bool:
        return self.level_mlp and bool(self.coarse or self.fine) and not self.pool_passes

    def checked(self, setup: Setup) -> Self:
        if self.normalises_each_pass() and setup.batch_size < 2:
            raise TaxoscopeError(
                "The level MLPs' batch normalisation needs two images. Raise train.batch_size, or set "
                "method.level_mlp=false."
            )
        if self.prior == "estimated" and self.imbalance > 1:
            raise TaxoscopeError("method.imbalance states the prior, and method.prior=estimated estimates it. Set one.")
        if self.prior == "depleted" and not setup.labels_hidden:  # the data's own labels say nothing of the rest
            return self.model_copy(update={"prior": "uniform"})
        return self


class GcdSettings(PretrainedSettings):
    """The defaults are SimGCD's. Taxo-GCD's recipes change the weights, and add the tree and the inner step."""

    name: Literal["gcd"] = "gcd"
    distil_weight: float = Field(default=0.65, ge=0)
    """Of self-distillation and the mean entropy together (Eq. 3)."""
    entropy_weight: float = Field(default=1.0, ge=0)
    """Of the mean entropy within that, the papers' epsilon."""
    contrast_weight: float = Field(default=0.65, ge=0)
    """Of the contrastive loss over all images (Eq. 1)."""
    label_weight: float = Field(default=0.35, ge=0)
    """Of the labelled images' cross-entropy (Eq. 4)."""
    supcon_weight: float = Field(default=0.35, ge=0)
    """Of the supervised contrastive loss (Eq. 2)."""
    contrast_temperature: PositiveFloat = 1.0
    """As in SimGCD's code. Taxo-GCD prints 0.07."""
    supcon_temperature: PositiveFloat = 0.07
    """As in SimGCD's code. Taxo-GCD prints 1.0."""
    tree_head: Literal["none", "shared", "conditional"] = "none"
    """`conditional` is Deep-RTC's. `shared` is one softmax over the leaves' inherited scores."""
    node_weight: float = Field(default=0.1, ge=0)
    """Of the node-conditional loss (Eq. 6), or of the `shared` head's cross-entropy."""
    cut_weight: float = Field(default=0.2, ge=0)
    """Of stochastic tree sampling (Eq. 7)."""
    cut_probability: Share = 0.1
    """That a random cut stops at an internal node."""
    meta: Literal["none", "first_order", "second_order"] = "none"
    """How the gradient passes through the label-free inner step, if there is one."""
    inner_lr: float = Field(default=1e-4, ge=0)
    """The rate of the inner step and of `eval --adapt`."""
    inner_contrast: Share = 0.35
    """The contrastive share of the inner loss (Eq. 9)."""
    labelled_only: bool = False
    """Train on no unlabelled image, as Taxo-GCD's text says."""

    def checked(self, setup: Setup) -> Self:
        if setup.batch_size // 2 < setup.ranks and not self.labelled_only:
            raise TaxoscopeError(
                f"Half of train.batch_size={setup.batch_size} is labelled, which is less than one image for each "
                f"of {setup.ranks} ranks. Raise it, or use fewer ranks."
            )
        if self.has_tree_head() and not setup.has_tree:
            raise TaxoscopeError(
                "The tree head needs a taxonomy. Give `pack` --taxonomy, set split.taxonomy, or set "
                "method.tree_head=none."
            )
        weights = self.distil_weight, self.contrast_weight, self.label_weight, self.supcon_weight
        if not any(weights) and not (self.has_tree_head() and self.node_weight):
            raise TaxoscopeError("The losses' weights are 0. Raise one, such as method.label_weight.")
        return self

    def has_tree_head(self) -> bool:
        return self.tree_head != "none"


class DiscoverSettings(MethodSettings):
    name: Literal["discover"] = "discover"
    finetune: bool = False
    """Train the head and `model.train_blocks`, for `train.steps` or else 300. It runs the backbone, so wants a GPU."""
    text_model: str = "timm/ViT-B-16-SigLIP"
    """The OpenCLIP model that matches `--names` to the new categories: a Hugging Face id or a folder."""
    fewest_classes: ClassVar[int] = 1
    needs_guide: ClassVar[bool] = True

    def checked(self, setup: Setup) -> Self:
        if setup.batch_size < 4 * setup.ranks:
            raise TaxoscopeError(f"A quarter of train.batch_size is labelled. Set it to at least {4 * setup.ranks}.")
        if setup.classes != "auto" and setup.classes > (most := setup.known + setup.unlabelled):
            raise TaxoscopeError(
                f"classes={setup.classes} is more than the unlabelled photos can fill. Set it to at most {most}."
            )
        return self

    def cached_views(self) -> int:
        return 0 if self.finetune else 1

    def trains_backbone(self) -> bool:
        return self.finetune
