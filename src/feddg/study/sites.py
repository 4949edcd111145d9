"""What a study may ask of its sites, whether their images are on this machine or at the sites themselves."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from feddg.data.shapes import Shapes
from feddg.records.fit import Fit
from feddg.records.record import Question
from feddg.settings.resolve import Settings

# Against two cores without bf16.
GPU_SPEEDUP = 100


@dataclass(frozen=True)
class Request:
    """One model to fit on `sources`, and then to score at each of `unseen`.

    A fold, a control, a trial and the final model differ only in these sets of sites.
    """

    experiment: str
    settings: Settings
    sources: tuple[str, ...]
    unseen: tuple[str, ...]
    seed: int
    keep_weights: bool = False
    # Whether to draw figures, which show held-out images.
    draws: bool = False

    @property
    def held_out(self) -> str | None:
        """Return the site that a fold leaves out. None for any other fit."""
        return self.unseen[0] if len(self.unseen) == 1 else None

    @property
    def where(self) -> str:
        if self.held_out and not self.settings.clients.alone:
            return f"without {self.held_out}"
        return f"only {', '.join(self.sources)}" if self.unseen else "all domains"

    @property
    def label(self) -> str:
        return f"{self.experiment}, {self.where}, seed {self.seed}"

    @property
    def identity(self) -> tuple[object, ...]:
        """Equal for requests that one fit answers."""
        return self.label, self.sources, self.settings.model_dump_json(), self.keep_weights, self.draws


class Sites(ABC):
    # In order of name.
    names: list[str]
    classes: list[str]
    # The sites at which a model that has not seen them can be scored.
    scorable: list[str]
    # Whether one client can be given all the sources' images.
    can_pool: bool
    # How many images they have in all, as far as they tell.
    images: int
    # Whether they all train on a GPU.
    has_gpu: bool

    def fit(self, requests: Sequence[Request]) -> list[Fit]:
        """Return each request's fit. Work that is done is reused, and work that was begun goes on."""
        return [fit for fit in self.try_fits(requests, ()) if fit]

    def try_fits(self, requests: Sequence[Request], excused: tuple[type[Exception], ...]) -> list[Fit | None]:
        """Return each request's fit, or None where it fails with one of the errors `excused`."""
        distinct = {request.identity: request for request in requests}
        fits = dict(zip(distinct, self._fit_each(list(distinct.values()), excused), strict=True))
        return [fits[request.identity] for request in requests]

    def unseen_by(self, sources: Iterable[str]) -> tuple[str, ...]:
        return tuple(sorted(set(self.names) - set(sources)))

    def announce(self, requests: Sequence[Request]) -> None:  # noqa: B027
        """Tell the user what these requests will take."""

    def with_gains(self, requests: Sequence[Request], fits: Sequence[Fit]) -> list[Fit]:
        """Return the fits with the gain of adapting each to its held-out site, where that can be found."""
        return list(fits)

    def preview(self, request: Request) -> None:  # noqa: B027
        """Show a provisional estimate, if the request's features will take long."""

    def minutes_left(self, requests: Sequence[Request]) -> float:
        """Return about how long the requests will take these sites."""
        return self.minutes(requests) / (GPU_SPEEDUP if self.has_gpu else 1)

    def objection(self, candidate: str) -> str | None:
        """Return why the sites will not train the candidate of this name, or None if they will."""
        return None

    @abstractmethod
    def with_subgroups(self, fits: Sequence[Fit], question: Question | None) -> list[Fit]:
        """Return the fits with their scores by subgroup, from which the question's threshold can be counted."""

    @abstractmethod
    def minutes(self, requests: Sequence[Request]) -> float:
        """Return what the requests cost if nothing is cached, in minutes of two cores without bf16."""

    @abstractmethod
    def key(self, request: Request) -> str:
        """Return a hash of all that the request's result depends on."""

    @abstractmethod
    def class_counts(self, sources: Sequence[str], settings: Settings) -> list[int] | None:
        """Return the sources' training images of each class, or None if they keep that to themselves."""

    @abstractmethod
    def shapes(self, sources: Sequence[str]) -> Shapes:
        """Return the summed shapes of the sources' images, as far as they tell."""

    @abstractmethod
    def can_validate(self, sources: Sequence[str], settings: Settings) -> bool:
        """Return whether any of the sources has an image to validate on."""

    @abstractmethod
    def _fit_each(self, requests: Sequence[Request], excused: tuple[type[Exception], ...]) -> list[Fit | None]: ...
