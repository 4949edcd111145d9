"""Pretrained weights: where they come from, and the networks that they load into."""
