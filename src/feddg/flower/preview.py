"""What a site's owner is shown: before joining, and afterwards."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import yaml

from feddg.core.progress import say
from feddg.data.dataset import Item
from feddg.federation.client import ClientSetup
from feddg.federation.preview import would_send
from feddg.flower.bundles.deliver import MODELS
from feddg.flower.envelope import Model
from feddg.flower.family import Family, Sides
from feddg.flower.overview.profile import mark_seen
from feddg.flower.site import Site
from feddg.flower.summaries import FAMILIARITY, is_filtered
from feddg.methods.base import WEIGHTS
from feddg.methods.message import Message, Refusal
from feddg.privacy.audit import AUDIT, PROFILE, SCALES, SCORES, SINGLE, SUBGROUPS, read_log
from feddg.privacy.claims import privacy_notes, protected_unit
from feddg.privacy.policy import Policy, read_policy
from feddg.privacy.secure_sum import KEY_FILE, public_key
from feddg.privacy.small_cells import shown_subgroups
from feddg.privacy.spending import site_name, spent

# Of each side, for a family whose features the study may never need.
_SAMPLE = 16
_FEATURES = "the sum of each class's features, and their Gram matrix, which tells whether a given image was used"
# What a kind of message tells whoever reads it without masks or noise.
_SHOWS = {
    WEIGHTS: "a model trained further on its images, from which they can be partly reconstructed",
    "scores": "its count of each class, and histograms that come close to the scores of single images",
    "counts": "its numbers of images, and its losses",
    "moments": _FEATURES,
    "statistics": _FEATURES,
    "survey": "each class's mean colour, and how its images' mean layout on a grid of 4 x 4 changes when they turn",
}


def what_would_leave(site: Site) -> str:
    """Say what the study would send from this site, what that shows, and what its policy would refuse."""
    policy = read_policy(site.folder)
    if not site.families:
        return "\n".join(_evaluation(site, policy))
    first, *later = site.families
    lines = []
    if site.agreement.chooses:
        names = ", ".join(family.candidate.name for family in site.families)
        lines += [
            f"The study tries these families in order, as far as its budget goes: {names}.",
            "Each is trained with each site, and with pairs of sites or groups of them, left out, and scored at those.",
            f"\nFamily {first.candidate.name}",
        ]
    sent, refusals = _of_family(site, first, first.sides(policy))
    lines += sent
    for family in later:
        lines += [f"\nFamily {family.candidate.name}", *_of_later_family(site, family, policy)]
    lines += [""] if later else []
    lines += _outside_the_rounds(site, policy) + _evaluation(site, policy) + _protection(site)
    verdict = [f"This site would refuse: {cause}." for cause in refusals] or ["Its policy allows this study."]
    return "\n".join(lines + verdict)


def _of_later_family(site: Site, family: Family, policy: Policy) -> list[str]:
    """Describe a family from a few images, so that the preview computes no features that may never be needed."""
    declined = _refusal(partial(site.admit, family, site.agreement.sums(site.settings)))
    verdict = [f"This site would decline it, and the study would go on without it: {declined}."] if declined else []
    if _refusal(partial(family.sides, policy)):
        return verdict
    few = {side: rows[:: math.ceil(len(rows) / _SAMPLE) or 1] for side, rows in family.sides(policy).items()}
    lazy = Family(family.candidate, site.dataset, len(site.agreement.sites), site.work, lazy=True)
    sent, refusals = _of_family(site, lazy, few)
    return sent + (verdict or [f"This site would stop the study when it comes to this: {cause}." for cause in refusals])


def _of_family(site: Site, family: Family, sides: Sides) -> tuple[list[str], list[str]]:
    """Return lines on what training the family sends and shows, and the causes for which the site would refuse it."""
    guard, settings = family.guard(site.spending), family.settings
    policy, sums = guard.policy, site.agreement.sums(settings)
    # The trial round needs something to validate on, which in the study another site may have.
    sides = sides | {"validation": sides["validation"] or sides["train"][:1]}
    # Balancing, which the sites' counts may turn on, only adds to what is sent.
    setup = family.setup(sides, Model(seed=0, alone=False, balanced=family.candidate.may_balance))
    setup.model.name_classes(site.agreement.labels)
    sent = would_send(setup)
    lines = [f"Methods: {', '.join(settings.method_types)}", "In each run, this site would send:"]
    for (exchange, kind), (times, size) in sent.items():
        lines.append(f"  {exchange}: {kind}, {size:,} bytes, {times} time(s); {_who_reads(site, kind)}")
    lines += _familiarity(family, sides, setup, policy)
    lines += [f"Note: {note}." for note in privacy_notes(settings, settings.method_types)]
    if withheld := family.withheld(policy):
        least, names = policy.least_class_images, ", ".join(sorted(withheld))
        lines += [f"It holds back the classes with fewer than {least} images to train on: {names}."]
    if how := family.shown_to_sites(sums):
        lines += [f"The other sites can learn what it sends, since {how}."]
    kinds = [kind for _, kind in sent] + ([SCALES] if site.dataset.scales else [])
    checks: list[Callable[[], object]] = [
        partial(site.admit, family, sums),
        partial(policy.check_shown_to_sites, how),
        *(partial(policy.check_kinds, [kind]) for kind in dict.fromkeys(kinds)),
    ]
    if settings.privacy.private:
        checks.append(partial(guard.check_budget, site.spending.charges()))
    return lines, list(dict.fromkeys(filter(None, map(_refusal, checks))))


def _who_reads(site: Site, kind: str) -> str:
    privacy = site.settings.privacy
    if privacy.masking and not kind.startswith(SINGLE):
        return "masked: the server reads only the sum"
    if privacy.private:
        return "the server reads this site's own, with noise"
    shows = _SHOWS.get(kind.removeprefix(SINGLE))
    return f"the server reads this site's own: {shows}" if shows else "the server reads this site's own"


def _familiarity(family: Family, sides: Sides, setup: ClientSetup, policy: Policy) -> list[str]:
    privacy = family.settings.privacy
    if privacy.private or is_filtered(setup):
        return []
    if refusal := _refusal(partial(policy.check_kinds, [FAMILIARITY])):
        return [f"It would not send {FAMILIARITY!r}, so models flag no unfamiliar images: {refusal}."]
    (message := Message()).put(WEIGHTS, setup.model.state_dict())
    size = family.familiarity_of(sides, setup, message).size()
    return [
        f"For each model it sends {FAMILIARITY!r}, {size:,} bytes{', masked' if privacy.masking else ''}: "
        "the mean and covariance of its images' features, and histograms of its validation scores."
    ]


def _evaluation(site: Site, policy: Policy) -> list[str]:
    try:
        items = site.evaluator.admit(policy)
    except Refusal as refusal:
        return [f"It would not answer `feddg flower evaluate`: {refusal}."]
    told = (
        f"For `feddg flower evaluate` it sends {SCORES!r}: a confusion matrix and histograms of {len(items):,} images."
    )
    has_subgroups = policy.allows(SUBGROUPS) and any(item.subgroups for item in items)
    return [told, *(_subgroups(items, policy) if has_subgroups else [])]


def _subgroups(items: Sequence[Item], policy: Policy) -> list[str]:
    least = policy.least_subgroup_patients
    shown = Counter(pair for values in shown_subgroups(items, least) for pair in values.items())
    whole = Counter(pair for item in items for pair in item.subgroups.items())
    return [
        f"With them it sends {SUBGROUPS!r}: the name, scores and confusion matrix of each subgroup, "
        f"without what would tell of fewer than {least} patients:",
        *(
            f"  {column} {value}: " + (f"{sent} of {count} images" if (sent := shown[column, value]) else "held back")
            for (column, value), count in sorted(whole.items())
        ),
    ]


def _outside_the_rounds(site: Site, policy: Policy) -> list[str]:
    privacy = site.settings.privacy
    greeting = "a keyed hash of its images" if privacy.hides else "a hash of its images"
    if site.tells_counts(policy):
        greeting += ", and its counts of images by class, of unreadable images and of warnings"
    if site.dataset.scales:
        greeting += f", with {SCALES!r}: the rounded values that its detectors show as black and as white"
    lines = [f"Before the first round it sends its hardware and {greeting}."]
    if site.tells_counts(policy):
        rows = site.families[0].sides(policy)["train"]
        counts = Counter(site.dataset.items[row].label for row in rows)
        lines += [f"  Images to train on: {', '.join(f'{label} {count:,}' for label, count in sorted(counts.items()))}"]
    if site.tells_counts(policy) and site.agreement.chooses:
        shapes = site.shapes(policy)
        lines += [f"  Their mean side, {shapes.side:.0f} px, and their aspects' spread, {shapes.aspect_factor:.2f}"]
    if profile := site.profile(policy):
        lines += [f"Now that you have seen it, it also sends this {PROFILE!r} of its images:", f"  {profile}"]
        mark_seen(site.folder, profile)
    else:
        lines += [f"It sends no {PROFILE!r} of its images' sizes and intensities."]
    if site.may_be_left_out and policy.allows(SCORES):
        lines += [f"When it is left out it sends {SCORES!r}: a confusion matrix and histograms of all its images."]
    else:
        lines += [f"It would refuse to be left out, since it then sends {SCORES!r}."]
    if site.sends_subgroups(policy):
        rows = site.families[0].sides(policy, scores=True)["validation"]
        lines += _subgroups([site.dataset.items[row] for row in rows], policy)
    elif site.agreement.subgroups:
        lines += [f"It would not send {SUBGROUPS!r}."]
    if site.agreement.final:
        lines += [f"It gets the final model, in {site.folder / MODELS}."]
    if site.agreement.final and policy.sites_may_read and not privacy.private:
        lines += ["The other sites may get it with its card, which gives this site's scores and warnings by name."]
    if not privacy.hides:
        verb = "sends" if policy.sites_may_read and not policy.least_peers else "would refuse to send"
        lines += [f"For the controls it {verb} a model of its images alone, which the other sites get to score."]
    return lines


def _protection(site: Site) -> list[str]:
    privacy = site.settings.privacy
    if not privacy.private:
        return ["There is no differential privacy: a model shows roughly what this site's classes are like."]
    unit = protected_unit(privacy, site.dataset.group_unit)
    claim = f"Each run is differentially private for each {unit}, at ε = {privacy.epsilon:g} and δ = {privacy.delta:g}."
    return [claim, spent(site.folder)]


def _refusal(check: Callable[[], object]) -> str | None:
    try:
        check()
    except Refusal as refusal:
        return str(refusal)
    return None


def key_line(folder: Path) -> str:
    """Return the site's public key for masking, as a line for the other sites' policies."""
    name = site_name(folder)
    if (folder / KEY_FILE).exists():
        say(f"{folder / KEY_FILE} was there already. If it came with the folder, the server knows it: delete it.")
    say("Give this line to the other sites' owners, not by way of the server. It goes under peers in their policies.")
    return "  " + yaml.safe_dump({name: public_key(folder)}, allow_unicode=True).rstrip()


def what_has_left(folder: Path) -> str:
    """Sum up the site's audit log and its spent budget."""
    entries, times, sizes = read_log(folder / AUDIT), Counter[str](), Counter[str]()
    sent = [entry for entry in entries if entry.kinds is not None]
    for entry in sent:
        for kind, size in (entry.kinds or {}).items():
            label = f"{kind}, masked" if entry.masked_with and not kind.startswith(SINGLE) else kind
            times[label], sizes[label] = times[label] + 1, sizes[label] + size
    span = f", from {sent[0].time} to {sent[-1].time}" if sent else ""
    lines = [f"{len(sent):,} replies have left {site_name(folder)}{span}."]
    lines += [f"  {kind}: {sizes[kind]:,} bytes in {times[kind]:,} of them" for kind in sorted(times)]
    refusals = Counter(entry.refused for entry in entries if entry.refused)
    lines += [f"Refused {count} time(s): {cause!r}" for cause, count in refusals.items()]
    lines += [spent(folder)]
    if entries:
        lines += [f"{folder / AUDIT} has a line for each reply."]
    return "\n".join(lines)
