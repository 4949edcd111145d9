"""Trains on images as other sites might have made them: in another scale, sharpness, stain and light."""

from feddg.core.schema import Options
from feddg.data.batches import Batch
from feddg.data.shifts import shifted
from feddg.methods.base import Client, Method


class ShiftOptions(Options):
    # Also turn and mirror the images, which suits those that have no upright.
    turn: bool = True


class Shift(Method):
    options_type = ShiftOptions
    reads_pixels = True
    moves_pixels = True

    def transform(self, client: Client, batch: Batch) -> Batch:
        turn = self.options.turn
        return batch.with_images(shifted(batch.images, client.random("shift"), turn=turn, mirror=turn))
