"""The command line, called in this process."""

import json
import os
import sys
from unittest import mock

from hydra import compose, initialize_config_module

from ddtree.experiments.harness.studies import read_settings
from ddtree.run import main


def config(*overrides):
    with initialize_config_module("ddtree.conf", version_base="1.3"):
        return compose("config", list(overrides))


def settings(*overrides):
    """What the study would be given."""
    return read_settings(config(*overrides))


def run(*args):
    """0, or what the command exits with: its error line, or a status."""
    with mock.patch.object(sys, "argv", ["ddtree.run", *map(str, args)]), mock.patch.dict(os.environ):
        try:
            main()
        except SystemExit as stop:
            return stop.code or 0
    return 0


def write_jsonl(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def read_jsonl(file):
    return [json.loads(line) for line in file.read_text().splitlines()]
