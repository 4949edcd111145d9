"""A study, from the server's side. It holds no image: sites train, validate and score."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch

from feddg.config import Settings
from feddg.device import Device
from feddg.errors import FedDGError
from feddg.evaluation.records import file_safe
from feddg.federation.checkpoint import Checkpoint
from feddg.federation.rounds import Weights, train_rounds
from feddg.files import building, digest, read_json, write_file, write_json
from feddg.flower.remote import Post, Remote, Sites
from feddg.flower.study import Study
from feddg.message import Message
from feddg.pipeline.bundle import check_replaceable, write_bundle
from feddg.pipeline.job import RESULT, WEIGHTS, initial_model, settings_key
from feddg.pipeline.plan import identity
from feddg.pipeline.provenance import describe_run
from feddg.pipeline.report import keep_run, write_run_report
from feddg.reporting.card import model_card


def run_study(study: Study, post: Post, out: Path) -> None:
    """`out` gets what `feddg run` writes, but for the figures, which would show images."""
    settings = study.resolved()
    if study.final:
        check_replaceable(out / "model")
    sites = Sites(post, study, study.terms(settings))
    sites.greet()
    records = []
    for held_out in sorted(study.sites) if study.held_out is None else study.held_out:
        for seed in study.seeds:
            result, weights = _finished(sites, settings, held_out, seed, out / ".work")
            records.append(keep_run(out, result, []))
            if seed == study.seeds[0]:
                folder = out / "models" / f"without-{file_safe(held_out)}"
                write_bundle(folder, settings, result, weights, model_card(result, records[-1:]))
    if records:
        current = {study.experiment: {study.name: identity(settings) | {"data": records[0]["data"]}}}
        write_run_report(out, study.name, current, published=False)
    if study.final:
        result, weights = _finished(sites, settings, None, study.seeds[0], out / ".work")
        write_bundle(out / "model", settings, result, weights, model_card(result, records))


def _finished(
    sites: Sites, settings: Settings, held_out: str | None, seed: int, work: Path
) -> tuple[dict[str, Any], Path]:
    """The result and the selected weights: from an earlier start, from its checkpoint on, or anew."""
    where = {site: [facts["data"], facts["hardware"]["precision"]] for site, facts in sites.facts.items()}
    # With the folder in the key, two servers' runs never share a state at a site.
    key = digest(settings_key(settings), sites.terms, where, held_out, seed, str(work.resolve()))[:24]
    folder, unfinished = work / "runs" / key, work / "checkpoints" / key
    if not folder.exists():
        result, weights = _train(sites, settings, held_out, seed, Checkpoint(unfinished))
        with building(folder) as fresh:
            write_json(fresh / RESULT, result)
            write_file(fresh / WEIGHTS, Message(weights).to_bytes())
    shutil.rmtree(unfinished, ignore_errors=True)
    named = {"experiment": sites.study.experiment, "dataset": sites.study.name, "caveat": ""}
    return named | read_json(folder / RESULT), folder / WEIGHTS


def _train(
    sites: Sites, settings: Settings, held_out: str | None, seed: int, checkpoint: Checkpoint
) -> tuple[dict[str, Any], Weights]:
    study, sources = sites.study, [site for site in sites.facts if site != held_out]
    _check_sources(sites, settings, sources)
    first = sites.facts[sources[0]]
    model = initial_model(settings, len(study.labels), first["parts_width"], seed)
    initial = dict(model.state_dict())

    def confusion(weights: Weights) -> np.ndarray:
        if held_out is None:
            return np.zeros((len(study.labels),) * 2, int)
        message = Message()
        message.put("weights", weights)
        ((_, reply),) = sites.ask({held_out: sites.addressed(held_out, message, task="score")}, "while scoring")
        return np.array(reply.meta["confusion"])

    def oracle(weights: Weights) -> float:
        return float(100 * (counts := confusion(weights)).trace() / counts.sum())

    runtime, label = (
        Remote(sites, sources, initial, checkpoint, seed),
        f"without {held_out}" if held_out else "all sites",
    )
    observer = oracle if settings.oracle and held_out else None
    trained = train_rounds(initial, settings.make_methods(), runtime, settings, checkpoint, seed, label, observer)
    selected = confusion(trained.selected)
    last = selected if trained.selected_round == len(trained.curve) else confusion(trained.last)
    # A site gives only counts. In order of true class, they amount to a list of predictions.
    true, guessed = np.indices(selected.shape).reshape(2, -1)
    lists = {"labels": (true, selected), "selected": (guessed, selected), "last": (guessed, last)}
    result = describe_run(settings, trained, model, Device(torch.device("cpu"), "fp32")) | {
        "held_out": held_out,
        "seed": seed,
        "data": digest({site: facts["data"] for site, facts in sites.facts.items()})[:12],
        "classes": study.labels,
        "sources": sources,
        "clients": len(sources),
        "parts_width": first["parts_width"],
        "hardware": first["hardware"] | {"sites": {site: facts["hardware"] for site, facts in sites.facts.items()}},
        "skipped": [f"an image at {site}" for site, facts in sites.facts.items() for _ in range(facts["skipped"])],
        "truncated": [],
        "predictions": {name: np.repeat(values, counts.ravel()).tolist() for name, (values, counts) in lists.items()},
    }
    return result, trained.selected


def _check_sources(sites: Sites, settings: Settings, sources: list[str]) -> None:
    if not any(sites.facts[site]["validation"] for site in sources):
        raise FedDGError("no source site has an image to validate on: some class needs two different images")
    for name, kind in settings.method_types.items():
        if kind.federated_only and len(sources) == 1:
            raise FedDGError(f"{name} needs two sites to train on: add a site, or set held_out: [] in the study")
