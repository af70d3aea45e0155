"""The launcher and its settings."""

from dataclasses import dataclass, field, fields
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra_plugins.hydra_submitit_launcher.config import BaseQueueConf, SlurmQueueConf
from hydra_plugins.hydra_submitit_launcher.submitit_launcher import BaseSubmititLauncher

from sendoff._submitit import parameters


@dataclass
class SendoffQueueConf(SlurmQueueConf):  # type: ignore[misc]
    _target_: str = "hydra_plugins.sendoff_launcher.SendoffLauncher"
    options: dict[str, Any] = field(default_factory=dict)


class SendoffLauncher(BaseSubmititLauncher):  # type: ignore[misc]
    __module__ = "hydra_plugins.sendoff_launcher"
    _EXECUTOR = "sendoff"

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        shared = {each.name for each in fields(BaseQueueConf)} | {"max_num_timeout", "options"}
        slurm = {name: self.params.pop(name) for name in list(self.params) if name not in shared}
        self.params["options"] = parameters.as_options(parameters.for_slurm(slurm)) | self.params["options"]


ConfigStore.instance().store(group="hydra/launcher", name="sendoff", node=SendoffQueueConf(), provider="sendoff")
