"""A study's pretrained weights, for a machine without internet."""

import shutil
from collections.abc import Collection
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from feddg.core.files import scratch_folder
from feddg.flower.agreement import Agreement, read_agreement
from feddg.flower.trust import check_trust
from feddg.pretrained.convert import timm_builds
from feddg.pretrained.hub import FILE_NAME, PINNED, SAM_WEIGHTS, from_hub, local_folder, repository, weights_file
from feddg.pretrained.text import has_text_tower
from feddg.settings.params import AUTO, read_params
from feddg.settings.resolve import Settings
from feddg.study.default.rules import Decided
from feddg.study.run import selection_of


def candidate_settings(agreement: Agreement | None, *, with_gpu: bool) -> list[Settings]:
    """Return the settings of each family that a study may train, or that the default may."""
    candidates = agreement.candidates() if agreement else selection_of(read_params(), AUTO, {}, "", None).candidates
    large = [each.decided(Decided(network="large")) for each in candidates if with_gpu and "network" in each.open]
    return [each.settings for each in candidates] + large


def needed_weights(candidates: list[Settings]) -> list[str]:
    return sorted(
        {name for each in candidates for name in each.backbone_type.weights(each.backbone_options) + each.frozen_models}
    )


def is_at_hand(name: str) -> bool:
    """Return whether the weights can be read without a download."""
    if _is_file(name):
        return Path(name).expanduser().is_file()
    model, _, revision = name.partition("@")
    if local_folder(name):
        return True
    return isinstance(try_to_load_from_cache(model, FILE_NAME, revision=revision or PINNED.get(model)), str)


def save_weights(folder: Path | None, out: Path, allowed: Collection[str] = ()) -> str:
    """Copy all that the study in `folder` would download into `out`, as FEDDG_WEIGHTS lays it out."""
    if agreement := read_agreement(folder) if folder else None:
        check_trust(agreement, allowed)
    candidates, lines = candidate_settings(agreement, with_gpu=True), []
    frozen = {name for each in candidates for name in each.frozen_models}
    for name in needed_weights(candidates):
        if _is_file(name):
            lines += [f"  {name}: a file, which you must copy to the same path yourself"]
        else:
            lines += [f"  {name}: {_save(name, out, is_frozen=name in frozen) / 1e6:,.0f} MB"]
    if not lines:
        return "This study needs no pretrained weights."
    return "\n".join([*lines, f"Copy {out} to the site, and there set FEDDG_WEIGHTS to that folder."])


def _save(name: str, out: Path, *, is_frozen: bool) -> int:
    """Save one model, with the files that transformers needs beside its weights. Return their bytes."""
    source, kinds = weights_file(name), ["AutoTokenizer"] if has_text_tower(name) else []
    if is_frozen and not timm_builds(name) and repository(name) not in SAM_WEIGHTS.values():
        kinds.append("AutoImageProcessor")
    (target := out / repository(name)).mkdir(parents=True, exist_ok=True)
    with scratch_folder(out) as scratch:
        for kind in ["AutoConfig", *kinds] if kinds else []:
            from_hub(kind, name).save_pretrained(scratch)
        # The weights come last, since a folder that has them counts as whole.
        files = [*scratch.iterdir(), shutil.copyfile(source, scratch / FILE_NAME)]
        return sum(file.replace(target / file.name).stat().st_size for file in files)


def _is_file(name: str) -> bool:
    return name.endswith(".safetensors")
