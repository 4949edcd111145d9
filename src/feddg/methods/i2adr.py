"""I²-ADR (Meng et al., 2022): channels attend to different places, and the model to all that its teachers do."""

import copy
from collections.abc import Callable

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss

from feddg.data.examples import Batch
from feddg.methods.base import TRAIN, Client, Method, Pass, Round, blocks, domain_count
from feddg.models.base import BlockBackbone
from feddg.models.inference import evaluating
from feddg.options import Options
from feddg.ranges import Range

TEACHERS = "teachers"


class I2ADROptions(Options):
    diversity_weight: float = Field(0.05, ge=0)
    channels: int = Field(10, ge=1)
    attention_weight: float = Field(200.0, ge=0)
    # The teachers' training, in rounds' worth of steps.
    teacher_effort: int = Field(10, ge=1, le=10_000)


def attention(features: Tensor, channels: int) -> Tensor:
    """[B, H W]: each channel's softmax over the places, and then at each place the mean of the highest channels."""
    return features.float().flatten(2).softmax(dim=2).topk(min(channels, features.shape[1]), dim=1).values.mean(dim=1)


def diversity_loss(attended: Tensor) -> Tensor:
    """0 if every place has channels of its own, and nearly 1 if all channels look alike."""
    return 1 - attended.mean()


class I2ADR(Method):
    options_type = I2ADROptions
    ranges = {"diversity_weight": Range(0.005, 0.5, log=True), "attention_weight": Range(2, 500, log=True)}
    backbone = BlockBackbone
    backbone_traits = ("grid",)
    pooled_only = True

    def notes(self) -> list[str]:
        return ["I²-ADR is built from a description, on the last block, without its expanding module and its repulsion"]

    def schedule(self, rounds: list[Round]) -> list[Round]:
        return [Round((TRAIN,), TEACHERS, everyone=True, effort=self.options.teacher_effort), *rounds]

    def begin(self, client: Client) -> None:
        copies = nn.ModuleList(copy.deepcopy(client.model) for _ in range(domain_count(client)))
        self.teachers = client.companion(TEACHERS, copies if client.phase == TEACHERS else copies.requires_grad_(False))

    def forward(self, client: Client, batch: Batch, plain: Callable[[Batch], Pass]) -> Pass:
        if client.phase == TEACHERS:
            return self._teach(client, batch)
        loss, pooled, attended = self._pass(blocks(client), batch)
        with torch.no_grad(), evaluating(self.teachers):
            joint = torch.stack([self._pass(teacher, batch)[2] for teacher in self.teachers]).amax(dim=0)  # type: ignore[arg-type]
        return Pass(loss + self.options.attention_weight * mse_loss(attended, joint), [pooled])

    def _teach(self, client: Client, batch: Batch) -> Pass:
        assert batch.domains is not None
        loss = batch.images.new_zeros((), requires_grad=True)
        pooled = batch.images.new_zeros(len(batch.labels), blocks(client).feature_width)
        for domain, teacher in enumerate(self.teachers):
            if (rows := batch.domains == domain).sum() > 1:
                own, pooled[rows], _ = self._pass(teacher, batch.rows(rows))  # type: ignore[arg-type]
                loss = loss + own
        return Pass(loss, [pooled.detach()])

    def _pass(self, model: BlockBackbone, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        features = model.forward_features(batch)
        pooled, attended = model.pool(features), attention(features, self.options.channels)
        task = cross_entropy(model.classify(pooled), batch.labels)
        return task + self.options.diversity_weight * diversity_loss(attended), pooled, attended


METHOD = I2ADR
