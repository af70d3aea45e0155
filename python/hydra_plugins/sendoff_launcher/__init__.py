"""Hydra's launcher `sendoff`. It takes the settings of `submitit_slurm`, and sendoff's own in `options`."""

from importlib.util import find_spec

# Hydra imports every plugin, also where this one's extra is not installed.
if find_spec("hydra_plugins.hydra_submitit_launcher"):
    from ._launcher import SendoffLauncher

    __all__ = ["SendoffLauncher"]
