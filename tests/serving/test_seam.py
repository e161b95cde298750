"""The plugin takes nothing private from vLLM but what `seam.py` lists, and a vLLM that differs is refused."""

import ast
import inspect
from dataclasses import make_dataclass
from importlib import import_module
from pathlib import Path

import pytest

import ddtree.serving
from ddtree import DDTreeError
from ddtree.serving.seam import PATCHES, PRIVATE_NAMES, check_seam, patch, wrap
from tests.serving.harness import vllm

ROOT = Path(ddtree.serving.__file__).parent
NODES = {file: list(ast.walk(ast.parse(file.read_text()))) for file in ROOT.rglob("*.py")}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_replace"  # a named tuple's


def private_names_of_vllm(file):
    """Those that the file imports, overrides, or reads without defining them."""
    nodes = NODES[file]
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    defined |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    names = {node.attr for node in attributes} - defined
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom)]
    names |= {
        alias.name for node in imports if (node.module or "").startswith("vllm") for alias in node.names
    }

    module = import_module(".".join(["ddtree.serving", *file.relative_to(ROOT).with_suffix("").parts]))
    for _, subclass in inspect.getmembers(module, inspect.isclass):
        bases = [base for base in subclass.__mro__ if base.__module__.startswith("vllm")]
        if subclass.__module__ == module.__name__:
            names |= {name for name in defined & vars(subclass).keys() if any(name in vars(b) for b in bases)}
    return set(filter(is_private, names))


def test_every_private_name_and_patch_is_listed():
    import tests.serving.cpu.worker  # noqa: F401  It lets the GPU's modules import.

    used = set().union(*(private_names_of_vllm(file) for file in NODES if file.stem != "__init__"))
    assert used == {use.name for use in PRIVATE_NAMES}
    others = (nodes for file, nodes in NODES.items() if file.stem != "seam")
    calls = [node for nodes in others for node in nodes if isinstance(node, ast.Call)]
    patched = {call.args[1].value for call in calls if getattr(call.func, "id", "") in ("patch", "wrap")}
    assert patched == {use.name for use in PATCHES}
    check_seam()


def test_a_patch_is_undone():
    class Layer:
        def forward(self):
            return "vLLM's"

    layer = Layer()
    with patch(layer, "forward", lambda: "ours"), patch(Layer, "forward", None):
        assert layer.forward() == "ours"
    with wrap(Layer, "forward", lambda usual, layer: f"not {usual(layer)}"):
        assert layer.forward() == "not vLLM's"
    assert layer.forward() == "vLLM's" and not vars(layer)


def test_an_attribute_that_vllm_has_renamed_stops_the_start(monkeypatch):
    import tests.serving.cpu.worker  # noqa: F401

    source = inspect.getsource
    monkeypatch.setattr(inspect, "getsource", lambda module: source(module).replace("mask_stride", "stride"))
    with pytest.raises(DDTreeError, match="mask_stride is gone"):
        check_seam()


def test_an_unknown_field_of_the_batch_stops_the_start(models, monkeypatch):
    from vllm.v1.worker.gpu import input_batch

    grown = make_dataclass("InputBatch", [("by_row", list, None)], bases=(input_batch.InputBatch,))
    monkeypatch.setattr(input_batch, "InputBatch", grown)
    refusal = r'InputBatch has the unknown field by_row\. Change "method" to "dflash"'
    with pytest.raises(DDTreeError, match=refusal), models.serve("dense"):
        pytest.fail("the engine started")


def test_a_private_method_that_changed_or_went_is_named(monkeypatch):
    from vllm.v1.core.sched.scheduler import Scheduler

    monkeypatch.setattr(Scheduler, "_update_after_schedule", lambda self, scheduler_output, new: None)
    monkeypatch.delattr(Scheduler, "_needs_no_more_steps")
    with pytest.raises(
        DDTreeError, match=rf"{vllm.__version__} .*_steps is gone; .*_schedule takes \(.*new\)"
    ):
        check_seam()
