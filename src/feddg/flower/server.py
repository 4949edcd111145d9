"""A study, from the server's side. It holds no image: sites train, validate and score."""

from functools import partial
from pathlib import Path
from typing import Any

import torch

from feddg.config import Settings
from feddg.data.images import DECODING
from feddg.device import Device, keep_freed_memory
from feddg.errors import FedDGError
from feddg.federation.checkpoint import Checkpoint
from feddg.federation.client import SUMMARY
from feddg.federation.roles import Roles, Weights
from feddg.federation.rounds import train_rounds
from feddg.federation.server import withhold_frozen
from feddg.files import digest, write_file, write_json
from feddg.flower.remote import Post, Remote, Sites
from feddg.flower.replies import Inspector
from feddg.flower.study import Study
from feddg.message import TERMS, Message, tensor_bytes
from feddg.methods.base import VALIDATE
from feddg.pipeline.job import RESULT, WEIGHTS, Finished, RunStore, held_out_scores, initial_model, settings_key
from feddg.pipeline.provenance import describe_run
from feddg.pipeline.publish import check_output, publish
from feddg.scores import Summary


def run_study(study: Study, post: Post, out: Path) -> None:
    """`out` gets what `feddg run` writes, but for the figures and predictions, which are of single images."""
    settings, seeds = study.resolved(), study.seeds
    check_output(out)
    keep_freed_memory()
    sites = Sites(post, study, study.terms(settings))
    sites.greet()
    where = {site: [facts["data"], facts["hardware"]["precision"]] for site, facts in sites.facts.items()}
    key = digest(settings_key(settings), sites.terms, where)
    finished = partial(_finished, sites, settings, key, out / ".work")
    runs = [
        finished(held_out, seed, settings.keeps_model(first_seed=seed == seeds[0], by_default=True))
        for held_out in (sorted(study.sites) if study.held_out is None else study.held_out)
        for seed in seeds
    ]
    if runs := runs + ([finished(None, seeds[0], True)] if study.final else []):
        publish(out, settings, runs, key, published=False)


def _finished(
    sites: Sites, settings: Settings, key: str, work: Path, held_out: str | None, seed: int, keep_weights: bool
) -> Finished:
    """From an earlier start, from its checkpoint on, or anew."""
    # With the folder in the key, two servers' runs never share a state at a site.
    store = RunStore(work, digest(key, held_out, seed, str(work.resolve()))[:24], True)
    label = f"without {held_out}" if held_out else "all sites"
    result = store.complete(label, partial(_train, sites, settings, held_out, seed, label, store))
    facts = sites.facts.items()
    named = {"experiment": sites.study.experiment, "dataset": sites.study.name, "caveat": "", "truncated": []}
    flawed = {
        "skipped": [f"an image at {site}" for site, own in facts for _ in range(own["skipped"])],
        # A warning names files, so its text stays at the site.
        "warnings": [
            f"{site} has {n} warning(s) about its images, in its log" for site, f in facts if (n := f["warnings"])
        ],
    }
    return Finished(named | result | flawed, store.finished, keep_weights)


def _train(
    sites: Sites, settings: Settings, held_out: str | None, seed: int, label: str, store: RunStore, fresh: Path
) -> None:
    study, sources = sites.study, [site for site in sites.facts if site != held_out]
    _check_sources(sites, settings, sources)
    first, checkpoint = sites.facts[sources[0]], Checkpoint(store.unfinished)
    model = initial_model(settings, len(study.labels), first["parts_width"], seed)
    model.name_classes(study.labels)
    roles = Roles(model, freeze_batch_norm=settings.freeze_batch_norm)

    def score(weights: Weights) -> Summary:
        message, site = Message(meta={"exchange": VALIDATE, "round": 0, "phase": "held out"}), str(held_out)
        message.put("weights", weights)
        withhold_frozen(message, roles)
        check = Inspector(VALIDATE, roles, len(study.labels)).flaw
        asked = {site: sites.addressed(site, message, task="score", seed=seed)}
        ((_, reply),) = sites.ask(asked, "while scoring", check)
        return Summary.from_arrays(reply.get(f"{TERMS}/{SUMMARY}"))

    trained = train_rounds(
        dict(model.state_dict()),
        roles,
        settings.make_methods(),
        Remote(sites, sources, roles, checkpoint, seed),
        settings,
        checkpoint,
        seed,
        label,
        (lambda weights: score(weights).metrics()["accuracy"]) if settings.oracle and held_out else None,
    )
    result: dict[str, Any] = describe_run(settings, trained, model, Device(torch.device("cpu"), "fp32")) | {
        "held_out": held_out,
        "seed": seed,
        "data": digest({site: facts["data"] for site, facts in sites.facts.items()})[:12],
        "decoding": DECODING,
        "classes": study.labels,
        "sources": sources,
        "clients": len(sources),
        "parts_width": first["parts_width"],
        "hardware": first["hardware"] | {"sites": {site: facts["hardware"] for site, facts in sites.facts.items()}},
        "images": {},
    }
    if held_out:
        selected = score(trained.selected)
        is_last = trained.selected_round == len(trained.curve)
        result |= held_out_scores(selected, selected if is_last else score(trained.last))
    write_json(fresh / RESULT, result)
    write_file(fresh / WEIGHTS, tensor_bytes(trained.selected))


def _check_sources(sites: Sites, settings: Settings, sources: list[str]) -> None:
    if not any(sites.facts[site]["validation"] for site in sources):
        raise FedDGError("no source site has an image to validate on: some class needs two different images")
    for name, kind in settings.method_types.items():
        if kind.federated_only and len(sources) == 1:
            raise FedDGError(f"{name} needs two sites to train on: add a site, or set held_out: [] in the study")
