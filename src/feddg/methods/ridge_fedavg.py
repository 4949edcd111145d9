"""FedAvg from the class-weighted ridge head. That head's round is kept if no later one validates better."""

from feddg.methods.base import TRAIN, Round, Server, kind_of
from feddg.methods.weighted_ridge import WeightedRidge


class RidgeThenFedAvg(WeightedRidge):
    trains = True

    def schedule(self, rounds: list[Round]) -> list[Round]:
        return super().schedule(rounds) + rounds

    def finish(self, server: Server, exchange: str) -> None:
        super().finish(server, exchange)
        if kind_of(exchange) == TRAIN:
            server.weights = server.mean


METHOD = RidgeThenFedAvg
