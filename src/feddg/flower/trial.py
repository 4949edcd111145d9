"""A whole federation on one machine, on loopback, to try it."""

import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from feddg.cores import usable_cores
from feddg.data.sources import open_data
from feddg.flower.credentials import site_folder, write_folders
from feddg.flower.launch import LOOPBACK, free_port, stay_connected, submit, superlink
from feddg.flower.site import prepare_site
from feddg.flower.study import Study
from feddg.options import validated
from feddg.pipeline.publish import check_output


def try_on_loopback(data: Path, out: Path, choices: dict[str, Any]) -> None:
    """Each domain of `data` becomes a site. `choices` are keys of the study."""
    check_output(out, data if data.exists() else None)
    opened, folder = open_data(data, out / ".work"), out / ".work/flower"
    images = opened.listing.images
    names = {"sites": sorted({found.domain for found in images}), "classes": sorted({found.label for found in images})}
    study = validated(Study, {"name": opened.name, "server": f"{LOOPBACK}:{free_port()}", **names, **choices})
    # New keys each time. The sites keep their state and parts, so the same command resumes.
    shutil.rmtree(fresh := folder / "new", ignore_errors=True)
    write_folders(fresh, study)
    shutil.copytree(fresh, folder, dirs_exist_ok=True)
    shutil.rmtree(fresh)
    for site in study.sites:
        # What was passed over belongs to no site, so the first one reports it.
        remarks = opened.listing.remarks if site == study.sites[0] else []
        own = replace(opened.listing, images=[found for found in images if found.domain == site], remarks=remarks)
        prepare_site(site_folder(folder, site), own)
    os.environ["OMP_NUM_THREADS"] = str(max(1, usable_cores() // len(study.sites)))
    stop = threading.Event()
    with superlink(folder / "server") as home, ThreadPoolExecutor(len(study.sites)) as nodes:
        try:
            for site in study.sites:
                place = site_folder(folder, site)
                nodes.submit(stay_connected, place, stop, place / ".work/supernode.log")
            submit(folder / "server", out, home)
        finally:
            stop.set()
