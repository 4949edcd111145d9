"""Images that a tiny model can learn, and whose evidence lies in a known place."""

import numpy as np
from PIL import Image, ImageDraw

CORNERS = [(2, 2), (2, 18), (18, 2), (18, 18)]


def picture(seed, ill, site=0):
    """Smooth shades, tinted by site. An ill one has a red patch in a corner."""
    random = np.random.default_rng([seed, ill, site])
    shades = random.integers(60, 150, (3, 3, 3)) + 12 * np.roll([1, 0, -1], site)
    image = Image.fromarray(shades.astype(np.uint8)).resize((32, 32))
    if ill:
        x, y = CORNERS[seed % 4]
        ImageDraw.Draw(image).rectangle((x, y, x + 11, y + 11), (240, 20, 20))
    return image


def write_site(folder, site, *, swapped=False):
    for ill, count in ((False, 12), (True, 8)):
        (cases := folder / ("ill" if ill != swapped else "well")).mkdir(parents=True)
        for seed in range(count):
            picture(seed, ill, site).save(cases / f"{seed}.png")
    return folder


def write_sites(folder):
    for number, site in enumerate(("east", "north", "south")):
        write_site(folder / site, number)
    return folder
