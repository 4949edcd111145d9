"""A site's answer to the greeting: which families it will train, and what it tells of its images."""

from typing import TYPE_CHECKING

import numpy as np

from feddg.compute.device import usable_cards
from feddg.core.progress import say
from feddg.flower.envelope import Greeting
from feddg.flower.family import Family
from feddg.flower.overview.profile import was_seen
from feddg.methods.message import Refusal
from feddg.privacy.audit import SCALES
from feddg.privacy.disclosure import Sums
from feddg.privacy.policy import Policy

if TYPE_CHECKING:
    from feddg.flower.site import Site


def greeting_of(site: "Site", policy: Policy, sums: Sums, fingerprint: str) -> Greeting:
    """Return the greeting, or refuse the study."""
    dataset, privacy, (first, *later) = site.dataset, site.settings.privacy, site.families
    site.admit(first, sums)
    # The models need them to read this site's images, so it cannot take part without.
    policy.check_kinds([SCALES] if dataset.scales else [])
    told = _offer(site, first, policy, sums) | {
        "data": fingerprint,
        "later_families": [_offer(site, family, policy, sums) for family in later],
        "hardware": first.device.describe(),
        "has_gpu": bool(usable_cards()),
        "scales": dataset.scales or [],
        "has_subgroups": site.sends_subgroups(policy),
        "sites_may_read": policy.sites_may_read,
    }
    # Under masks or noise, whether any image has a group is told only if all must have one.
    if privacy.unit == "patient" or (not privacy.hides and any(item.group for item in dataset.items)):
        told["group_unit"] = dataset.group_unit
    if withheld := set().union(*(family.withheld(policy) for family in site.families)):
        say(f"Held back, with fewer than {policy.least_class_images} images: {', '.join(sorted(withheld))}.")
    if site.tells_counts(policy):
        told |= {
            "images": sum(item.label not in withheld for item in dataset.items),
            "skipped": len(dataset.skipped),
            "warnings": len(dataset.warnings),
            "withholds": bool(withheld),
        }
    if site.tells_counts(policy) and site.agreement.chooses:
        told["shapes"] = site.shapes(policy)
    if (profile := site.profile(policy)) and was_seen(site.folder, profile):
        told["profile"] = profile
    elif profile:
        say("It sends no profile of its images until its owner has seen that in `feddg flower preview`.")
    return Greeting.model_validate(told)


def _offer(site: "Site", family: Family, policy: Policy, sums: Sums) -> dict[str, object]:
    offer: dict[str, object] = {"parts_width": family.parts_width}
    try:
        site.admit(family, sums)
    except Refusal as refusal:
        say(f"Declined {family.candidate.name}: {refusal}")
        offer["declines"] = str(refusal)
    if site.tells_counts(policy):
        # A declined family has its counts too, since the budget is worked out from them.
        withheld, dataset = family.withheld(policy), site.dataset
        train, validation, scored = (
            [row for row in family.all_sides(scores=scores)[side] if dataset.items[row].label not in withheld]
            for scores, side in ((False, "train"), (False, "validation"), (True, "validation"))
        )
        classes = np.bincount(dataset.labels[train], minlength=len(dataset.classes)).tolist()
        offer |= {"classes": classes, "validation": len(validation), "scored": len(scored)}
    return offer
