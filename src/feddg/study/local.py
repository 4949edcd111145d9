"""Sites that are the domains of one data set on this machine."""

from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path

from feddg.compute.device import select_device, usable_cards
from feddg.compute.workers import Workers
from feddg.core.progress import say
from feddg.core.text import counted
from feddg.data.dataset import Dataset
from feddg.data.shapes import Shapes
from feddg.data.split import Split, SplitOptions, make_split
from feddg.metrics.clustering import score_subgroups
from feddg.records.fit import Fit
from feddg.records.record import Question, as_subgroups
from feddg.settings.resolve import Settings
from feddg.study.cost import feature_minutes, minutes_of
from feddg.study.default.provisional import show_provisional
from feddg.study.execute import missing_rows, one_per_cache, try_jobs, work_left_by
from feddg.study.gains import with_gains
from feddg.study.job import Job, source_classes
from feddg.study.sites import GPU_SPEEDUP, Request, Sites

_BF16_SPEEDUP = 2.5


class LocalSites(Sites):
    can_pool = True

    def __init__(
        self, dataset: Dataset, work: Path, workers: Workers, splits: dict[SplitOptions, Split] | None = None
    ) -> None:
        """`splits` holds those that are made already."""
        self.dataset, self.work, self.workers, self._splits = dataset, work, workers, splits or {}
        self.names, self.classes, self.images = dataset.domains, dataset.classes, len(dataset.items)
        self.scorable = sorted({item.domain for item in dataset.items if not item.also_at})
        self.has_gpu = bool(usable_cards())

    def job(self, request: Request) -> Job:
        return Job(**vars(request), dataset=self.dataset, split=self._split(request.settings))

    def has_done(self, requests: Sequence[Request]) -> bool:
        return not any(work_left_by(self.workers, list(map(self.job, requests)), self.work))

    def key(self, request: Request) -> str:
        return self.job(request).store(self.work).key

    def class_counts(self, sources: Sequence[str], settings: Settings) -> list[int]:
        return source_classes(self.dataset, {site: self._split(settings)[site] for site in sources})

    def shapes(self, sources: Sequence[str]) -> Shapes:
        return sum((self._shapes[site] for site in sources), Shapes())

    @cached_property
    def _shapes(self) -> dict[str, Shapes]:
        by_site = groupby(self.dataset.items, key=lambda item: item.domain)
        return {site: Shapes.of_site(list(items)) for site, items in by_site}

    def preview(self, request: Request) -> None:
        show_provisional(self.job(request), self.work, self.workers, self._speed(request.settings))

    def minutes_left(self, requests: Sequence[Request]) -> float:
        jobs = [self.job(request) for request in {each.identity: each for each in requests}.values()]
        jobs = [job for job, left in zip(jobs, work_left_by(self.workers, jobs, self.work), strict=True) if left]
        minutes = minutes_of(jobs)
        for job in one_per_cache(jobs):
            missing = self.workers.all(missing_rows, [(job.dataset, job.settings, self.work)])[0]
            minutes -= feature_minutes(job.settings, self.images - len(missing))
        return max(minutes, 0) / self._speed(requests[0].settings)

    def _speed(self, settings: Settings) -> float:
        """Return about how many times as fast the workers are as two cores without bf16."""
        if self.has_gpu:
            return GPU_SPEEDUP
        return self.workers.count / 2 * (_BF16_SPEEDUP if select_device(settings.precision).precision == "bf16" else 1)

    def can_validate(self, sources: Sequence[str], settings: Settings) -> bool:
        return any(self._split(settings)[site]["validation"] for site in sources)

    def minutes(self, requests: Sequence[Request]) -> float:
        return minutes_of([self.job(request) for request in {each.identity: each for each in requests}.values()])

    def with_gains(self, requests: Sequence[Request], fits: Sequence[Fit]) -> list[Fit]:
        return with_gains(list(map(self.job, requests)), fits, self.work, self.workers)

    def with_subgroups(self, fits: Sequence[Fit], question: Question | None) -> list[Fit]:
        values, joined = {(item.domain, item.path): item.subgroups for item in self.dataset.items}, []
        for fit in fits:
            for site, images in fit.predictions.items() if any(values.values()) else ():
                own = [values[site, path] for path in images.paths]
                fit = fit.with_scores(
                    subgroups=as_subgroups(score_subgroups(images.logits, images.labels, images.groups, own))
                )
            joined.append(fit)
        return joined

    def announce(self, requests: Sequence[Request]) -> None:
        jobs = list(map(self.job, requests))
        if not any(work := work_left_by(self.workers, jobs, self.work)):
            return
        for experiment in dict.fromkeys(job.experiment for job in jobs):
            own = [(job, left) for job, left in zip(jobs, work, strict=True) if job.experiment == experiment]
            settings, left = own[0][0].settings, [left for _, left in own if left]
            folds = sum(bool(job.unseen) for job, _ in own)
            runs = f"{folds} with a domain left out" + (" and 1 on all domains" if folds < len(own) else "")
            inputs = f"at {settings.trained_size} px" if settings.image_size else "on frozen features"
            steps = f"{counted(settings.rounds, 'round')} each, about {sum(left):,.0f} images through it"
            if left:
                say(
                    f"Runs of {experiment}: {runs}; {len(own) - len(left)} done already. "
                    f"They train {settings.backbone} {inputs}, {steps if settings.takes_steps else 'in closed form'}."
                )
        hardware = select_device(requests[0].settings.precision).describe()
        cores = f" on {self.workers.count} cores" if self.workers.count > 1 else ""
        say(f"Hardware: {hardware['device']}, {hardware['precision']}{cores}. If stopped, the same command resumes.")

    def _fit_each(self, requests: Sequence[Request], excused: tuple[type[Exception], ...]) -> list[Fit | None]:
        return try_jobs(list(map(self.job, requests)), self.work, self.workers, excused)

    def _split(self, settings: Settings) -> Split:
        if settings.split not in self._splits:
            self._splits[settings.split] = make_split(self.dataset, settings.split)
        return self._splits[settings.split]
