"""Studies to test on, and stand-ins for Flower's transport."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import product

import yaml
from safetensors.torch import load, load_file

from feddg.data.listing.files import scan_folder
from feddg.flower import remote
from feddg.flower.agreement import Agreement, read_agreement
from feddg.flower.credentials import site_folder, write_folders
from feddg.flower.node import stay_connected
from feddg.flower.server import run_study
from feddg.flower.site import Site, ingest_site, opened_site
from feddg.flower.trust import foreign
from feddg.methods.message import Message, tensor_bytes
from feddg.privacy.policy import POLICY
from feddg.privacy.secure_sum import public_key
from feddg.settings.params import Params
from tests.sites import CONSENT
from tests.support import TINY, tiny_default, write_images

SITES = ("flat", "neon", "outline", "painted")
THREE = ("flat", "neon", "painted")
CLASSES = ("person", "car", "fish", "flower", "house")
QUICK = TINY | {"rounds": 1, "local_steps": 1}
MASKED = QUICK | {"rounds": 2, "privacy.masking": True}
PRIVATE = QUICK | {"rounds": 2, "privacy.epsilon": 2, "privacy.sampling": 1, "freeze_batch_norm": True}


class Direct:
    """Hands each message to the site at once. `change` may alter a message, and `meddle` alter or lose a reply."""

    def __init__(self, folder, meddle=None, change=None):
        self.folder, self.meddle, self.change = folder, meddle, change
        # The sites, their latest replies, and each (site, message, reply).
        self.running, self.replies, self.seen = {}, {}, []

    def send(self, site, message):
        if site not in self.running:
            own = site_folder(self.folder, site)
            self.running[site] = Site(own, foreign(read_agreement(own)))
        message = wired(message)
        if self.change:
            self.change(message.meta)
        reply = self.running[site].answer(wired(message))
        self.seen.append((site, message, wired(reply)))
        self.replies[site] = message.meta, wired(reply)
        return site

    def poll(self, site, ticket):
        asked, reply = self.replies[site]
        if self.meddle:
            self.meddle(site, asked.get("round"), asked.get("exchange"), reply)
        return reply

    @property
    def heard(self):
        """All text that reached the server."""
        return json.dumps([[reply.meta, list(reply.tensors)] for _, _, reply in self.seen])

    def replies_of(self, site, exchange):
        return [reply for name, asked, reply in self.seen if (name, asked.meta.get("exchange")) == (site, exchange)]


class Killed(BaseException):
    pass


class Deadly(Direct):
    """Each message kills its victim once, after the site has worked on it and before the server has the reply."""

    def __init__(self, folder, victim):
        super().__init__(folder)
        self.victim, self.struck, self.latest = victim, set(), {}

    def poll(self, site, ticket):
        asked, _ = self.replies[site]
        # An opening goes by the exchange that it opens.
        if not (opens := asked.get("exchange") == "open"):
            self.latest[site] = asked["envelope"]["task"]["kind"], asked.get("round"), asked.get("exchange")
        moment = site, opens, self.latest[site]
        if moment in self.struck:
            return super().poll(site, ticket)
        self.struck.add(moment)
        if self.victim == "server":
            raise Killed
        del self.running[site]
        raise remote.Unavailable("lost its connection")


def run_until_done(study, post, out):
    while True:
        try:
            return run_study(study, post, out)
        except Killed:
            continue


def wired(message):
    return Message(load(tensor_bytes(message.tensors)), json.loads(json.dumps(message.meta)))


def small_families(monkeypatch, names):
    """Make `auto` choose among these families, with tiny models, here and in `feddg.run`."""
    params = Params.model_validate(tiny_default(names))
    for module in ("flower.agreement", "flower.trust", "study.run"):
        monkeypatch.setattr(f"feddg.{module}.read_params", lambda *_: params)


def with_label_files(root, sites, column, patients=12):
    """Write each site's images and label file, and one label file of them all. `column` gives a patient's sex."""
    header, rows = "path,label,patient,sex", {site: [] for site in sites}
    for site, label, number in product(sites, ("cat", "dog"), range(patients)):
        write_images(root, [path := f"{site}/{label}/{number}.png"], 32)
        rows[site].append(f"{path},{label},Patient-{site}-{label}{number},{column(site, number)}")
    for site, own in rows.items():
        (root / f"{site}.csv").write_text("\n".join([header, *own]))
    (root / "all.csv").write_text(
        "\n".join([f"{header},site", *(f"{row},{site}" for site in sites for row in rows[site])])
    )
    return root


def started(folder, data, rules=CONSENT, *, trains=True, **study):
    """Write a study, and return a `Direct` whose sites have opened their label files as `feddg flower site` does."""
    write_folders(folder, study := Agreement(**{"server": "127.0.0.1:1", "classes": ("cat", "dog")} | study))
    post = Direct(folder)
    for site in study.sites:
        agree(own := site_folder(folder, site), rules)
        with opened_site(
            own, data / f"{site}.csv", foreign(study), None, skip_unreadable=False, trains=trains
        ) as opened:
            post.running[site] = opened
    return study, post


def arrange(folder, drawn, experiment="fedavg", settings=TINY, *, rules=CONSENT, **more):
    """Write and prepare a study. The sites' owners add `rules` to the policies that they are handed."""
    given = {"server": "127.0.0.1:1", "sites": SITES, "classes": CLASSES, "held_out": ["painted"], "final": False}
    given |= {"controls": False, "flag_unfamiliar": False}
    study = Agreement(experiment=experiment, settings=settings, **given | more)
    write_folders(folder, study)
    for site in study.sites:
        agree(site_folder(folder, site), rules)
        ingest_site(site_folder(folder, site), scan_folder(drawn / site, one_site=True), foreign(study))
    return study


def agree(own, rules=CONSENT):
    (own / POLICY).write_text(yaml.safe_dump((yaml.safe_load((own / POLICY).read_text()) or {}) | rules))


def weights_in(out):
    return load_file(out / "models/without-painted/weights.safetensors")


def hidden(folder, drawn, settings=MASKED, rules=None, experiment="fedavg", **more):
    """Arrange a study of the final model, whose sites have pinned one another's keys."""
    study = arrange(folder, drawn, experiment, settings, **{"sites": SITES[:3], "held_out": None, "final": True} | more)
    peers = {site: public_key(site_folder(folder, site)) for site in study.sites}
    for site in study.sites:
        agree(site_folder(folder, site), {"peers": peers} | (rules or {}))
    return study


def losing(times, exchange="train"):
    lost = []

    def meddle(*where):
        if where[:3] == ("neon", 2, exchange) and len(lost) < times:
            lost.append(where)
            raise remote.Unavailable("lost its connection")

    return meddle


@contextmanager
def connected(answers):
    """`answers` maps a site's folder to what it does with a message."""
    stop = threading.Event()
    with ThreadPoolExecutor() as threads:
        running = [threads.submit(stay_connected, folder, answer, stop) for folder, answer in answers.items()]
        try:
            yield
        finally:
            stop.set()
    for each in running:
        each.result()


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
