"""One Typer command per DVC stage. Run one as `python -m stages.<name> --help`."""

import sys
from pathlib import Path

# An editable install points at the workspace. `dvc exp run --temp` must run the code of its own copy.
sys.path[:0] = [str(Path(__file__).resolve().parents[1] / folder) for folder in ("src", "plugins")]
