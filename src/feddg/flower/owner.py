"""What a site's owner is shown: before joining, and afterwards."""

import json
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from feddg.errors import FedDGError
from feddg.federation.preview import preview
from feddg.flower.site import COUNTS, Site, allows, site_name
from feddg.flower.summaries import FAMILIARITY, is_filtered
from feddg.message import Message
from feddg.methods.base import WEIGHTS
from feddg.privacy.audit import SINGLE
from feddg.privacy.guard import AUDIT, spent
from feddg.privacy.masks import KEY_FILE, public_key
from feddg.progress import say

_SCORES = f"{SINGLE}scores"


def what_would_leave(site: Site) -> str:
    setup, guard, settings = site.setup(0), replace(site.guard(), log=None), site.settings
    setup.model.name_classes(site.study.labels)
    hides, folds = settings.privacy.hides, site.study.folds(settings)
    lines = [preview(setup, settings.method_types, guard.policy)]
    counts = ", and its counts of images by class, of unreadable images and of warnings"
    lines += [f"Before the first round it sends its hardware and a {'keyed ' * hides}hash of its images"]
    lines[-1] += counts * (not hides and allows(guard.policy, COUNTS)) + "."
    if not (site.may_be_left_out and allows(guard.policy, _SCORES)):
        lines += [f"It would refuse to be left out, since it then sends {_SCORES!r}."]
    else:
        lines += [f"When it is left out it sends {_SCORES!r}: a confusion matrix and histograms of all its images."]
    if not (settings.privacy.private or is_filtered(setup)):
        message = Message(meta={"sites": len(site.study.sites)})
        message.put(WEIGHTS, setup.model.state_dict())
        size = site.familiarity(setup, Message(), message)[1].size()
        verb = "sends" if allows(guard.policy, FAMILIARITY) else "would refuse to send"
        lines += [f"For each model it {verb} {FAMILIARITY!r}, {size:,} bytes{', masked' * hides}: "]
        lines[-1] += "the mean and covariance of its images' features, and histograms of its validation scores."
    if not hides:
        lines += ["With controls, a model of its images alone goes to the server, and to the other sites to be scored."]
    try:
        guard.admit(len(setup.train), site.study.sites, leaves_out=len(folds) + site.study.final > 1)
    except FedDGError as error:
        lines += [f"This site would refuse: {error}."] * (str(error) not in lines[0])
    return "\n".join(lines)


def key_line(folder: Path) -> str:
    name = site_name(folder)
    if (folder / KEY_FILE).exists():
        say(f"{folder / KEY_FILE} was there already. If it came with the folder, the server knows it: delete it.")
    say("Give this line to the other sites' owners, not by way of the server. It goes under peers in their policies.")
    return "  " + yaml.safe_dump({name: public_key(folder)}, allow_unicode=True).rstrip()


def what_has_left(folder: Path) -> str:
    entries, times, sizes = _entries(folder), Counter[str](), Counter[str]()
    sent = [entry for entry in entries if "kinds" in entry]
    for entry in sent:
        for kind, size in entry["kinds"].items():
            label = kind + ", masked" * ("masked_with" in entry and not kind.startswith(SINGLE))
            times[label], sizes[label] = times[label] + 1, sizes[label] + size
    span = f", from {sent[0]['time']} to {sent[-1]['time']}" if sent else ""
    lines = [f"{len(sent):,} replies have left {site_name(folder)}{span}."]
    lines += [f"  {kind}: {sizes[kind]:,} bytes in {times[kind]:,} of them" for kind in sorted(times)]
    refusals = Counter(entry["refused"] for entry in entries if "refused" in entry)
    lines += [f"Refused {count} time(s): {cause!r}" for cause, count in refusals.items()]
    return "\n".join([*lines, spent(folder), *[f"{folder / AUDIT} has a line for each reply."] * bool(entries)])


def _entries(folder: Path) -> list[dict[str, Any]]:
    entries = []
    for line in (folder / AUDIT).read_bytes().splitlines() if (folder / AUDIT).exists() else ():
        # A line that a full disk cut short is of a reply that never left.
        with suppress(ValueError):
            entries.append(json.loads(line))
    return entries
