"""A client: (state, message) -> (state, reply)."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from feddg.data.augment import augment
from feddg.data.examples import Batch, Examples
from feddg.device import Device
from feddg.errors import FedDGError
from feddg.federation.batches import round_batches
from feddg.federation.graphs import ReplayedStep, Step, is_replayable, wants_graphs
from feddg.federation.optimizers import learning_rate, optimizer_state, restore_optimizer
from feddg.federation.options import Training
from feddg.message import Message
from feddg.methods.base import TRAIN, VALIDATE, Method, Pass, overrides
from feddg.models.base import Backbone, BlockBackbone
from feddg.models.inference import predict_logits
from feddg.seeds import derive_seed, generator

_REPORTED_LOSSES = 4


@dataclass(frozen=True)
class Site:
    """What stays the same on a client from message to message."""

    name: str
    train: Examples
    validation: Examples
    # Clients in one process may share it: every exchange that uses it first loads the server's weights.
    model: Backbone
    classes: int
    make_methods: Callable[[], Sequence[Method]]
    training: Training
    device: Device
    seed: int


def respond(site: Site, state: Message, message: Message) -> tuple[Message, Message]:
    client = LocalClient(site, state, message)
    kind = client.exchange.partition(":")[0]
    torch.manual_seed(derive_seed(site.seed, site.name, client.round, client.exchange))
    if weights := message.get("weights"):
        site.model.load_state_dict(weights)
    if kind == TRAIN:
        client.fit()
    elif kind == VALIDATE:
        client.reply.meta.update(client.validate())
    else:
        for method in client.methods:
            method.answer(client, client.exchange)
    client.reply.meta = json.loads(json.dumps(client.reply.meta))
    return client.state, client.reply


class LocalClient:
    """The `Client` that methods see, for the length of one message."""

    optimizer: torch.optim.Optimizer

    def __init__(self, site: Site, state: Message, message: Message) -> None:
        self._site = site
        self.name, self.device, self.classes = site.name, site.device, site.classes
        self.train, self.validation = site.train, site.validation
        self.model: Any = site.model
        self.state, self.message, self.reply = state, message, Message()
        self.exchange: str = message.meta["exchange"]
        self.round: int = message.meta["round"]
        self.phase: str = message.meta["phase"]
        self.methods = site.make_methods()
        self.steps = 0
        self._streams: dict[str, np.random.Generator] = {}

    def random(self, purpose: str) -> np.random.Generator:
        if purpose not in self._streams:
            self._streams[purpose] = generator(self._site.seed, self.name, self.round, self.exchange, purpose)
        return self._streams[purpose]

    def batches(self, purpose: str) -> Iterator[Batch]:
        training = self._site.training
        for positions in round_batches(len(self.train), training, self.random(f"{purpose} order")):
            batch = self.train.load(positions, self.device.where)
            yield batch.with_images(augment(batch.images, training.augment, self.random(f"{purpose} augmentation")))

    def validate(self) -> dict[str, float]:
        if len(self.validation) == 0:
            return {"images": 0, "correct": 0, "loss": 0.0}
        logits = predict_logits(self.model, self.validation, self.device)
        labels = torch.from_numpy(self.validation.labels)
        loss = self._finite(cross_entropy(logits, labels, reduction="sum"), "validation")
        return {"images": len(labels), "correct": int((logits.argmax(dim=1) == labels).sum()), "loss": float(loss)}

    def fit(self) -> None:
        options, meta = self._site.training.optimizer, self.message.meta
        rate = learning_rate(options, meta["phase_round"] - 1, meta["phase_rounds"])
        # The optimiser's state lasts from round to round within a phase.
        kept = self.state.get("optimizer") if self.state.meta.get("phase") == self.phase else {}
        self.optimizer = restore_optimizer(self.model, options, rate, kept)
        for method in self.methods:
            method.begin(self)
        self._enter_training()
        descend: Step = self._descend
        if wants_graphs(self.device.where) and is_replayable(self.model, self.methods):
            descend = ReplayedStep(descend, self.device.where)
        try:
            batches = (batch for _ in range(meta.get("effort", 1)) for batch in self.batches("train"))
            losses = torch.stack([self._step(batch, descend) for batch in batches])
        finally:
            self.model.restyle = None
        self._finite(losses, "training")
        for method in self.methods:
            method.end(self)
        self.state.put("optimizer", optimizer_state(self.model, self.optimizer))
        self.state.meta["phase"] = self.phase
        self.reply.put("weights", self.model.state_dict())
        self.reply.meta.update(images=len(self.train), steps=self.steps, loss=float(losses.mean()))
        self.reply.meta["first_losses"] = losses[:_REPORTED_LOSSES].tolist()

    def _enter_training(self) -> None:
        self.model.train()
        for layer in self.model.modules():
            if self._site.training.freeze_batch_norm and isinstance(layer, nn.BatchNorm2d):
                layer.eval()
        if restylers := [method for method in self.methods if overrides(method, "restyle")]:
            self.model.restyle = partial(self._restyle, restylers)

    def _restyle(self, methods: list[Method], site: int | str, features: Tensor) -> Tensor:
        for method in methods:
            features = method.restyle(self, site, features)
        return features

    def _step(self, batch: Batch, descend: Step) -> Tensor:
        self.optimizer.zero_grad()
        for method in self.methods:
            batch = method.transform(self, batch)
        loss = descend(batch)
        self.steps += 1
        # A GPU is asked only once a round, so that no step waits for it.
        return self._finite(loss, "training") if self.device.where.type == "cpu" else loss

    def _descend(self, batch: Batch) -> Tensor:
        leader = next((method for method in self.methods if overrides(method, "forward")), None)
        with self.device.autocast():
            done = leader.forward(self, batch, self._plain_pass) if leader else self._plain_pass(batch)
        loss = done.loss
        for method in self.methods:
            if (penalty := method.penalty(self, batch, done)) is not None:
                loss = loss + penalty
        loss.backward()
        for method in self.methods:
            method.gradients(self)
        self.optimizer.step()
        return loss.detach()

    def _plain_pass(self, batch: Batch) -> Pass:
        if not isinstance(self.model, BlockBackbone):
            return Pass(cross_entropy(self.model(batch), batch.labels))
        pooled = self.model.pool(self.model.forward_features(batch))
        return Pass(cross_entropy(self.model.classify(pooled), batch.labels), [pooled])

    def _finite(self, loss: Tensor, kind: str) -> Tensor:
        if not loss.isfinite().all():
            raise FedDGError(
                f"the {kind} loss of client {self.name} is NaN or infinite in round {self.round}: "
                "try a lower optimizer.lr"
            )
        return loss
