"""`feddg adapt`: a new bundle for one site. It needs nothing from the sites that trained the old one."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from feddg.bundle.adaptation import is_fine_tuned, with_labels, without_labels
from feddg.bundle.description import Adaptation
from feddg.bundle.format import check_new_folder, write_adapted
from feddg.bundle.loaded import Loaded, find_bundle
from feddg.bundle.unlabelled import open_site
from feddg.core.files import scratch_folder, work_directory
from feddg.core.progress import say
from feddg.core.seeds import generator
from feddg.data.listing.columns import ColumnNames
from feddg.errors import FedDGError
from feddg.settings.params import Layer

# More would cost memory, and change little. With labels the classes share these evenly.
MOST_IMAGES = 1000
_LEAST_UNLABELLED = 20
# By so much, rounded shares may miss a sum of 1.
_ROUNDING = 0.02


def adapt(
    model: str | Path,
    site: str | Path,
    out: str | Path,
    *,
    labelled: bool | None = None,
    columns: ColumnNames = None,
    skip_unreadable: bool = False,
    shares: Mapping[str, float] | None = None,
) -> list[str]:
    """Adapt `model` to the images in `site`, write it to the new folder `out`, and return sentences on what was done.

    The images' labels are used if any is one of the model's classes, unless `labelled` says otherwise. Without
    labels, `shares` may give each class's share of the images. Those that it does not name divide the rest evenly.
    """
    site, out = Path(site), Path(out)
    check_new_folder(out)
    loaded, random = Loaded(find_bundle(model)), generator("adapt")
    loaded.check_classes(shares or {})
    known = class_shares(shares, loaded.classes) if shares else None
    with (
        scratch_folder() as scratch,
        open_site(site, loaded.classes, labelled, columns, work_directory(scratch)) as opened,
    ):
        listing = opened.listing
        for reading in listing.readings:
            say(reading)
        loaded.check_classes(found.label for found in listing.images if found.label)
        most, taken, images = MOST_IMAGES // len({found.label for found in listing.images}), Counter[str](), []
        for found in (listing.images[place] for place in random.permutation(len(listing.images))):
            taken[found.label] += 1
            images += [replace(found, domain=found.domain or site.name)] * (taken[found.label] <= max(most, 1))
        batches = list(loaded.batches(replace(listing, images=images), skip_unreadable))
    labels = Counter(label for batch in batches for label in batch.labels.tolist())
    # A file's name may be a patient's, and the card is shared.
    count, remarks, name = labels.total(), [], site.name if site.is_dir() else "the new site"
    if is_labelled := bool(labels) and -1 not in labels:
        if shares:
            raise FedDGError(f"shares stand in for labels, and {site} has labels: leave them out, or give --unlabelled")
        turn = has_no_upright(loaded.description.training.settings.get("options", {}))
        how = f"With {count:,} labelled images of {name}, {with_labels(loaded.model, batches, random, turn=turn)}."
        if absent := [name for number, name in enumerate(loaded.classes) if number not in labels]:
            remarks.append(f"No image was of {', '.join(absent)}: the new model may give that label too seldom.")
    elif count < _LEAST_UNLABELLED:
        raise FedDGError(f"adapting without labels needs {_LEAST_UNLABELLED} images or more, and {site} has {count}")
    else:
        part = without_labels(loaded.model, batches, known)
        done = f"{part:.0%} of the site's offset was taken off its scores" if part else "its scores stay as they were"
        how = f"With {count:,} unlabelled images of {name}, {done}."
        if known is None and part < 1:
            remarks.append(
                "Without labels, an offset is hard to tell from another mix of classes"
                f"{'' if part else ', and these images may be mostly of one class'}. "
                "Known shares (--share) gain more, and five labelled images of each class gain most."
            )
    note, same = Adaptation(how=how, remarks=remarks, images=count), not (is_labelled and is_fine_tuned(loaded.model))
    write_adapted(
        loaded.folder,
        out,
        loaded.model.state_dict(),
        note,
        pictures=loaded.read_pictures,
        same_features=same,
        scales=loaded.read_scales,
    )
    return [how, *remarks]


def class_shares(given: Mapping[str, float], classes: Sequence[str]) -> np.ndarray:
    """Return every class's share. If any that is given is above 1, they are all percentages."""
    whole = 100 if max(given.values()) > 1 else 1
    rest, others = 1 - sum(given.values()) / whole, len(classes) - len(given)
    if not all(share >= 0 for share in given.values()) or rest < -_ROUNDING or (not others and rest > _ROUNDING):
        total = sum(given.values())
        raise FedDGError(f"the classes' shares must be 0 or more and add up to {whole}, and these make {total:g}")
    return np.array([given[name] / whole if name in given else max(rest, 0) / others for name in classes])


def has_no_upright(options: Mapping[str, Layer]) -> bool:
    """Return whether a training with these options of its methods turned its images."""
    return bool(options.get("shift", {}).get("turn"))
