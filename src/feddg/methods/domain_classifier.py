"""A network of the model's own kind that tells the source domains apart."""

import copy

from torch import nn

from feddg.methods.base import Client, blocks, domain_count
from feddg.models.base import BlockBackbone


def domain_classifier(client: Client) -> BlockBackbone:
    network = copy.deepcopy(blocks(client))
    network.head, network.logit_adjustment = nn.Linear(network.feature_width, domain_count(client)), None
    return network
