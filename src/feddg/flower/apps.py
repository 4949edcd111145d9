"""The ServerApp and the ClientApp. A message travels as one safetensors array and its JSON metadata."""

import json
from pathlib import Path

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, RecordDict
from flwr.app import Message as FlowerMessage
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from safetensors import SafetensorError
from safetensors.torch import load

from feddg.errors import FedDGError
from feddg.files import write_json
from feddg.flower.remote import Unavailable
from feddg.flower.site import answer
from feddg.flower.study import read_study
from feddg.message import Message, tensor_bytes

server_app = ServerApp()
client_app = ClientApp()


@client_app.train()
def reply(message: FlowerMessage, context: Context) -> FlowerMessage:
    folder = Path(str(context.node_config["folder"]))
    return FlowerMessage(_pack(answer(folder, _unpack(message.content))), reply_to=message)


@server_app.main()
def serve(grid: Grid, context: Context) -> None:
    """`flwr run` succeeds whatever happens here, so the outcome goes to a file."""
    from feddg.flower.server import run_study

    folder, out, outcome = (Path(str(context.run_config[key])) for key in ("folder", "out", "outcome"))
    try:
        study = read_study(folder)
        run_study(study, GridPost(grid, study.timeout), out)
    except (FedDGError, OSError) as error:
        write_json(outcome, {"error": str(error)})
    else:
        write_json(outcome, {"error": None})


class GridPost:
    """A site is the node that was registered under its name, so its key vouches for that name."""

    def __init__(self, grid: Grid, timeout: float) -> None:
        self._grid, self._timeout = grid, timeout

    def send(self, site: str, message: Message) -> str | None:
        if (node := self._connected().get(site)) is None:
            return None
        sent = FlowerMessage(_pack(message), node, "train", ttl=self._timeout + 60)
        return next(iter(self._grid.push_messages([sent])), None)

    def poll(self, site: str, ticket: str) -> Message | None:
        for found in self._grid.pull_messages([ticket]):
            if found.has_error():
                raise Unavailable(f"stopped without a reply (Flower's error {found.error.code})")
            try:
                return _unpack(found.content)
            except (KeyError, ValueError, SafetensorError) as error:
                raise Unavailable("sent a reply that cannot be read") from error
        if site not in self._connected():
            raise Unavailable("lost its connection")
        return None

    def _connected(self) -> dict[str, int]:
        return {node.name: node.node_id for node in self._grid.get_nodes()}


def _pack(message: Message) -> RecordDict:
    tensors = Array(np.frombuffer(tensor_bytes(message.tensors), np.uint8))
    return RecordDict(
        {"tensors": ArrayRecord({"all": tensors}), "meta": ConfigRecord({"json": json.dumps(message.meta)})}
    )


def _unpack(content: RecordDict) -> Message:
    tensors = load(content.array_records["tensors"]["all"].numpy().tobytes())
    return Message(tensors, json.loads(str(content.config_records["meta"]["json"])))
