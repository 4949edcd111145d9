"""Fits on some of the sites, and the controls that are made of them."""

import numpy as np

from feddg.pipeline.job import run_job
from feddg.scores import Summary
from tests.support import job_for


def test_a_fit_on_some_sites_is_shared_by_folds_and_scored_on_each_other_site(dataset, tmp_path):
    first, second, *sources = dataset.domains
    asked = [job_for(dataset, held_out=fold).only_on(*sources[::way]) for fold, way in ((first, 1), (second, -1))]
    assert asked[0].store(tmp_path).key == asked[1].store(tmp_path).key
    result = run_job(asked[0], tmp_path).result
    assert (result["held_out"], result["sources"], list(result["elsewhere"])) == (None, sources, [first, second])
    for domain, scored in result["elsewhere"].items():
        assert all(path.startswith(domain) for path in scored["images"]["path"])
        labels = [dataset.classes.index(label) for label in scored["images"]["label"]]
        again = Summary.of(np.log(scored["images"]["probabilities"]), labels)
        assert again.confusion.tolist() == scored["selected"]["confusion"]
        assert Summary.from_json(scored["summary"]).describe() == scored["selected"]


def test_a_fit_on_all_sites_but_one_is_that_fold(dataset, tmp_path):
    fold = job_for(dataset)
    whole, done = run_job(fold.only_on(*fold.sources), tmp_path), run_job(fold, tmp_path)
    assert whole.result["elsewhere"]["painted"]["images"] == done.result["images"]
    assert done.settings == fold.settings
