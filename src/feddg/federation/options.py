"""How the clients are formed, and how each trains."""

from typing import Literal

from pydantic import Field

from feddg.data.augment import AugmentOptions
from feddg.options import Options


class OptimizerOptions(Options):
    name: Literal["sgd", "lion"] = "sgd"
    lr: float = Field(1e-3, gt=0)
    # The rate changes between rounds: along a cosine to `final_lr`, or to a tenth after `drop_after` of them.
    schedule: Literal["constant", "cosine", "step"] = "constant"
    final_lr: float = Field(1e-4, ge=0)
    drop_after: float = Field(0.8, gt=0, le=1)
    momentum: float = Field(0.9, ge=0, lt=1)
    betas: tuple[float, float] = (0.95, 0.98)
    weight_decay: float = Field(5e-4, ge=0)


class ClientOptions(Options):
    per_domain: int = Field(1, ge=1)
    # The share of each domain's images that is dealt out among all domains' clients.
    mixing: float = Field(0.0, ge=0, le=1)
    # The concentration of a Dirichlet draw that divides each class among a domain's clients. Smaller is more skewed.
    label_skew: float | None = Field(None, gt=0)
    # The share of the clients that train in a round.
    share: float = Field(1.0, gt=0, le=1)
    # One client with all source images: centralized training.
    pooled: bool = False


class Training(Options):
    rounds: int = Field(40, ge=1)
    local_epochs: int = Field(1, ge=1)
    # A fixed number of steps a round in place of `local_epochs`, and a cap on either.
    local_steps: int | None = Field(None, ge=1)
    max_steps: int | None = Field(None, ge=1)
    batch_size: int = Field(16, ge=2)
    drop_last: bool = False
    freeze_batch_norm: bool = False
    optimizer: OptimizerOptions = OptimizerOptions()
    augment: AugmentOptions = AugmentOptions()
    clients: ClientOptions = ClientOptions()
