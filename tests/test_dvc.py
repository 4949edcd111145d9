"""What DVC reruns, in a copy of the repository with three tiny experiments."""

import csv
import json
import re
import shutil

import pytest
import yaml

from feddg.params import nested
from tests.support import ROOT, TINY, copy_source, shell, site_names, write_images

pytestmark = pytest.mark.slow


def ran(repository, *arguments):
    return set(re.findall(r"Running stage '(.*)'", shell("dvc", *arguments, cwd=repository)))


def commit(repository):
    shell("git", "add", "-A", cwd=repository)
    shell("git", "commit", "--allow-empty", "-m", "State", cwd=repository)


def append(path, text):
    path.write_text(path.read_text() + text)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = copy_source(tmp_path_factory.mktemp("repository"), "stages", "plugins", ".dvc")
    for name in ("dvc.yaml", ".dvcignore", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    write_images(folder / "images", site_names())
    params = {
        "profile": "demo",
        "only": {},
        "profiles": {"demo": {"datasets": ["mine"], "seeds": [0], "leave_out": ["unused"]}},
        "datasets": {"mine": {"path": "images"}},
        "recipes": {"tiny": nested(TINY)},
        "experiments": {
            "fedavg": {"recipe": "tiny", "image_size": 32},
            "dsu": {"recipe": "tiny", "components": ["dsu"]},
            "unused": {"recipe": "tiny"},
        },
        "tables": {},
    }
    (folder / "params.yaml").write_text(yaml.safe_dump(params))
    for arguments in (["init"], ["config", "user.name", "Test"], ["config", "user.email", "test@localhost"]):
        shell("git", *arguments, cwd=folder)
    assert {"ingest@mine", "train@fedavg", "train@dsu", "tables"} <= ran(folder, "repro")
    commit(folder)
    return folder


def test_a_second_repro_runs_nothing(repository):
    assert ran(repository, "repro") == set()
    metrics = json.loads(shell("dvc", "metrics", "show", "--json", cwd=repository))[""]["data"]
    assert metrics["reports/demo/metrics.json"]["data"]["dsu"]["mine"]["source_val"] >= 0
    assert "source_val" in shell("dvc", "plots", "show", "--json", cwd=repository)


def test_table_code_and_methods_retrain_only_what_uses_them(repository):
    source = repository / "src/feddg"
    append(source / "reporting/tables.py", "EDITED = True\n")
    append(source / "methods/dsu.py", "EDITED = True\n")
    append(source / "models/columns.py", "EDITED = True\n")
    shutil.copy(source / "methods/fedprox.py", source / "methods/added.py")
    assert ran(repository, "repro") == {"plan", "train@dsu", "evaluate", "tables"}
    commit(repository)


def test_one_changed_setting_reruns_one_experiment(repository):
    stages = ran(repository, "exp", "run", "-S", "experiments.fedavg.image_size=24")
    assert {stage for stage in stages if stage.startswith("train")} == {"train@fedavg"}
    with (repository / "reports/demo/results.csv").open() as file:
        sizes = {row["experiment"]: row["image_size"] for row in csv.DictReader(file)}
    assert sizes["fedavg"] == "24"
    assert [size for name, size in sizes.items() if name.startswith("fedavg@")] == ["32"]
    commit(repository)


def test_temp_runs_its_own_copy_of_the_code(repository):
    """The installed package lacks the edit, as a workspace that has moved on would."""
    append(repository / "src/feddg/methods/dsu.py", "DSU.notes = lambda self: ['the queued code']\n")
    shell("dvc", "exp", "run", "--temp", "--name", "queued", cwd=repository)
    assert "the queued code" in shell(
        "git", "show", experiment_ref(repository) + ":reports/demo/tables.md", cwd=repository
    )


def experiment_ref(repository):
    refs = shell("git", "for-each-ref", "--format=%(refname)", "refs/exps", cwd=repository).split()
    return next(ref for ref in refs if ref.endswith("/queued"))
