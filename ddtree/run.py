"""`python -m ddtree.run [+experiment=NAME] [overrides]`"""

import sys
from importlib import import_module
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from ddtree.errors import DDTreeError


@hydra.main(config_path="pkg://ddtree.conf", config_name="config", version_base="1.3")
def main(cfg: DictConfig) -> None:
    try:
        study = import_module(f"ddtree.experiments.{cfg.study}")
        study.run(cfg, Path(HydraConfig.get().runtime.output_dir))
    except DDTreeError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
