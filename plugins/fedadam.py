"""An example of an aggregator: the server treats the clients' mean change as a gradient for Adam."""

from feddg import Method, Options, Server


class AdamOptions(Options):
    lr: float = 0.01


class FedAdam(Method):
    options_type = AdamOptions
    options: AdamOptions
    aggregates = True

    def finish(self, server: Server, exchange: str) -> None:
        if exchange != "train":
            return
        first, second, stepped = server.state.get("first"), server.state.get("second"), {}
        for name in server.parameters:
            change = server.mean[name] - server.weights[name]
            first[name] = 0.9 * first.get(name, 0) + 0.1 * change
            second[name] = 0.99 * second.get(name, 0) + 0.01 * change.square()
            stepped[name] = server.weights[name] + self.options.lr * first[name] / (second[name].sqrt() + 1e-3)
        server.state.put("first", first)
        server.state.put("second", second)
        server.weights = server.mean | stepped


METHOD = FedAdam
