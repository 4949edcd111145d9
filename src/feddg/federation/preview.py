"""What an experiment would send from a site, found by running a short round of it there. Nothing leaves."""

import json
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from feddg.errors import FedDGError
from feddg.federation.checkpoint import Checkpoint
from feddg.federation.client import ClientSetup
from feddg.federation.rounds import make_schedule
from feddg.federation.runtime import Local, simulated_guards
from feddg.federation.server import LoopServer
from feddg.files import scratch_folder
from feddg.methods.base import Method
from feddg.privacy.audit import SINGLE
from feddg.privacy.claims import privacy_notes
from feddg.privacy.policy import Policy

# Of the site's own images, for each stand-in for a peer.
_PEER_IMAGES = 8


def preview(setup: ClientSetup, methods: Mapping[str, type[Method]], policy: Policy) -> str:
    privacy, sent = setup.training.privacy, would_send(setup)
    lines = [f"Methods: {', '.join(methods)}", "In each run, this site would send:"]
    for (exchange, kind), (times, size) in sent.items():
        hidden = privacy.masking and not kind.startswith(SINGLE)
        seen = "masked: the server reads only the sum" if hidden else "the server reads this site's own"
        lines.append(f"  {exchange}: {kind}, {size:,} bytes, {times} time(s); {seen}{', with noise' * privacy.private}")
    lines += [f"Note: {note}." for note in privacy_notes(setup.training, methods)]
    lines += [] if privacy.private else ["There is no differential privacy."]
    checks: list[Callable[[], None]] = [partial(policy.check_settings, privacy, methods)]
    checks += [partial(policy.check_images, len(setup.train))]
    checks += [partial(policy.check_kinds, [kind]) for kind in dict.fromkeys(kind for _, kind in sent)]
    refusals = [f"This site would refuse: {cause}." for check in checks if (cause := _refusal(check))]
    return "\n".join(lines + (refusals or ["Its policy allows these methods and messages."]))


def would_send(setup: ClientSetup) -> dict[tuple[str, str], tuple[int, int]]:
    """By exchange and kind of message: how often in a run, and the most bytes at a time."""
    schedule = make_schedule(setup.make_methods(), setup.training)
    times = Counter((each.phase, name) for each in schedule for name in each.exchanges)
    sent: dict[tuple[str, str], tuple[int, int]] = {}
    for (phase, name), kinds in _logged(setup).items():
        for kind, size in kinds.items():
            count, most = sent.get(key := (name.partition(":")[0], kind), (0, 0))
            sent[key] = count + times[phase, name], max(most, size)
    return sent


def _logged(setup: ClientSetup) -> dict[tuple[str, str], dict[str, int]]:
    """The kinds in its audit log by phase and exchange, after a run of one round with one step."""
    everyone = setup.training.clients.model_copy(update={"share": 1})
    training = setup.training.model_copy(update={"rounds": 1, "max_steps": 1, "clients": everyone})
    own, methods = replace(setup, training=training), setup.make_methods()
    few = {"train": setup.train.part(0, _PEER_IMAGES), "validation": setup.validation.part(0, _PEER_IMAGES)}
    peers = range(max(1, training.privacy.noise_shares - 1))
    setups = [own, *(replace(own, name=f"{own.name}'s peer {number}", **few) for number in peers)]  # type: ignore[arg-type]
    schedule = make_schedule(methods, training)
    with scratch_folder() as scratch:
        checkpoint = Checkpoint(scratch / "run", setup.device.where)
        runtime = Local(setups, checkpoint)
        runtime.guards = simulated_guards(setups, scratch, logged=True)
        server = LoopServer(setup.roles, methods, runtime, training, checkpoint, setup.seed)
        server.weights = {name: tensor.clone() for name, tensor in setup.model.state_dict().items()}
        for index in range(len(schedule)):
            server.run_round(schedule, index)
        log = runtime.guards[own.name].log
        assert log is not None
        entries: list[dict[str, Any]] = [json.loads(line) for line in log.read_text().splitlines()]
    return {(schedule[entry["round"] - 1].phase, entry["exchange"]): entry["kinds"] for entry in entries}


def _refusal(check: Callable[[], None]) -> str | None:
    try:
        check()
    except FedDGError as error:
        return str(error)
    return None
