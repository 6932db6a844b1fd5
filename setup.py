"""Maps the packages to their folders. Everything else is in pyproject.toml."""

from setuptools import find_packages, setup

FOLDERS = {
    "cwbench": "cwbench",
    "cwbench_baselines": "baselines/cwbench_baselines",
    "cwbench_tasks": "tasks/cwbench_tasks",
    "cwbench_results": "results",
}
INNER = [f"cwbench.{name}" for name in find_packages("cwbench")]

setup(packages=[*FOLDERS, *INNER], package_dir=FOLDERS)
