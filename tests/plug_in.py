"""The job of docs/add-a-job.md, installed outside the package as that page says."""

import os
import re
import tomllib
from pathlib import Path

PAGE = (Path(__file__).parents[1] / "docs/add-a-job.md").read_text()


def install(folder, **more):
    """Returns an environment that has the plug-in, and any `more` entry points."""
    code, project = (re.search(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)[1] for language in ("python", "toml"))
    (info := folder / "threshold_job-1.dist-info").mkdir(parents=True)
    (folder / "threshold_job.py").write_text(code)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: threshold-job\nVersion: 1\n")
    ((group, entries),) = tomllib.loads(project)["project"]["entry-points"].items()
    lines = [f"[{group}]", *(f"{name} = {target}" for name, target in (entries | more).items())]
    (info / "entry_points.txt").write_text("\n".join(lines))
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}
