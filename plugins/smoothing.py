"""An example of a method from outside the package. Name it as `components: ["smoothing:LabelSmoothing"]`."""

from collections.abc import Callable
from typing import Any

from torch.nn.functional import cross_entropy

from feddg import Batch, Method, Options, Pass


class SmoothingOptions(Options):
    amount: float = 0.1


class LabelSmoothing(Method):
    options_type = SmoothingOptions

    def forward(self, client: Any, batch: Batch, plain: Callable[[Batch], Pass]) -> Pass:
        return Pass(cross_entropy(client.model(batch), batch.labels, label_smoothing=self.options.amount))
