"""A site's own rules, which no message of the server can change."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import Field

from feddg.errors import FedDGError
from feddg.options import Options, validated
from feddg.params import read_yaml
from feddg.privacy.audit import SINGLE
from feddg.privacy.masks import KEY_PREFIX
from feddg.privacy.options import PrivacyOptions, Unit

POLICY = "policy.yaml"
POLICY_TEMPLATE = """\
# This site's own rules. The server cannot change them. Remove the # before a rule to make it hold.

# The aggregators and components, and the kinds of message, that are allowed. The preview names those of a study.
#methods: [fedavg]
#messages: [weights, scores]

# The fewest images that it answers with, and the fewest other sites in a sum.
#least_images: 100
#least_peers: 2

# Send nothing but masked terms of a sum, and those single kinds that `messages` lists.
#require_masking: true
# The other sites' public keys for masking. Take each from its owner, never from the server.
#peers:
#  north: x25519:<64 hexadecimal digits>
# When its peers in a masked sum may change: never, after dropouts, or always, which lets the server subtract.
#regroup: dropouts

# Take part only in differentially private runs, until all of them together have spent this.
#budget: {epsilon: 4, delta: 1.0e-5, unit: image, shared_noise: false}
"""


class Budget(Options):
    epsilon: float = Field(ge=0.01, le=1000)
    delta: float = Field(1e-5, ge=1e-10, le=0.01)
    unit: Unit = "image"
    # Whether it counts on other sites' shares of the noise.
    shared_noise: bool = False


class Policy(Options):
    methods: tuple[str, ...] | None = None
    messages: tuple[str, ...] | None = None
    least_images: int = Field(0, ge=0)
    least_peers: int = Field(0, ge=0)
    require_masking: bool = False
    peers: dict[str, Annotated[str, Field(pattern=f"^{KEY_PREFIX}[0-9a-fA-F]{{64}}$")]] = {}
    regroup: Literal["never", "dropouts", "always"] = "dropouts"
    budget: Budget | None = None

    def check_settings(self, privacy: PrivacyOptions, methods: Iterable[str]) -> None:
        for name in methods:
            if self.methods is not None and name not in self.methods:
                raise FedDGError(f"its policy does not allow the method {name}")
        if self.require_masking and not privacy.masking:
            raise FedDGError("its policy requires privacy.masking")
        if self.budget and not privacy.private:
            raise FedDGError("its policy has a budget, and so requires privacy.epsilon")
        if self.budget and privacy.unit != self.budget.unit:
            raise FedDGError(f"its policy's budget requires privacy.unit to be {self.budget.unit}")
        if self.budget and privacy.noise_shares > 1 and not self.budget.shared_noise:
            raise FedDGError("its policy's budget does not allow privacy.noise_shares")

    def check_images(self, images: int) -> None:
        if images < self.least_images:
            raise FedDGError("it has fewer images than its policy's least_images")

    def check_peers(self, peers: int) -> None:
        if peers < self.least_peers:
            raise FedDGError(f"its policy requires {self.least_peers} other sites in a sum, and there are {peers}")

    def check_kinds(self, kinds: Iterable[str]) -> None:
        for kind in kinds:
            by_default = not (self.require_masking and kind.startswith(SINGLE))
            if not (by_default if self.messages is None else kind in self.messages):
                raise FedDGError(f"its policy does not list {kind!r} under messages")


def read_policy(folder: Path) -> Policy:
    """Without a file, all is allowed. So one under a name that is nearly right is an error."""
    if (folder / POLICY).exists():
        try:
            return validated(Policy, _rules(folder / POLICY))
        except FedDGError as error:
            raise FedDGError(f"in {POLICY}: {error}".replace(str(folder / POLICY), "it")) from error
    if stray := next(folder.glob("[Pp][Oo][Ll][Ii][Cc][Yy]*"), None):
        raise FedDGError(f"its policy must be named {POLICY}, not {stray.name}")
    return Policy()


def _rules(path: Path) -> Any:
    """YAML would take a rule that is given twice, or left blank, for a weaker one."""
    if not isinstance(rules := read_yaml(path), dict):
        return {} if rules is None else rules
    document: Any = yaml.compose(path.read_bytes(), yaml.SafeLoader)
    names = [name.value for name, _ in document.value]
    for name, value in rules.items():
        if names.count(name) > 1 or value is None:
            raise FedDGError(f"{name} {'has no value' if value is None else 'stands twice'}")
    return rules
