"""Which of vLLM's KV connectors may run beside trees.

During the target's pass a tree's nodes lie in consecutive slots, and a hybrid's state is still that of the
round before. Only after the commit is the cache a chain's. So a connector can be right if it copies whole
blocks of accepted tokens between steps. One that saves each layer during the pass could store other branches,
and one that exchanges a hybrid's states with another engine expects vLLM's own layout of them for drafts.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from vllm.config import KVTransferConfig
from vllm.v1.worker.gpu.kv_connector import KVConnector

from ddtree.errors import DDTreeError

# `--kv-offloading-size` gives one of these. Add a connector only with a test in test_connectors.py.
SERVED = ("OffloadingConnector", "SimpleCPUOffloadConnector")


def check_connector(transfer: KVTransferConfig | None) -> None:
    """Raise unless the engine has no connector, or one that is tested with trees."""
    if transfer is None or transfer.kv_connector is None:
        return
    refused = None
    trigger = transfer.get_from_extra_config("store_trigger", "on_compute")
    if transfer.kv_connector_module_path:
        refused = f"the KV connector {transfer.kv_connector} of {transfer.kv_connector_module_path}"
    elif transfer.kv_connector not in SERVED:
        refused = f"the KV connector {transfer.kv_connector}"
    elif trigger != "on_compute":
        refused = f"KV offloading with the store_trigger {trigger}"
    elif getattr(transfer, "enable_kv_checksum", False):  # They are summed before the commit.
        refused = "enable_kv_checksum"
    if refused:
        raise DDTreeError(
            f"ddtree does not support {refused}: drop --kv-transfer-config and --kv-offloading-backend. "
            f"It serves --kv-offloading-size, which is {' or '.join(SERVED)}"
        )


@contextmanager
def paused(connector: KVConnector) -> Iterator[None]:
    """Hide the plugin's own steps from the connector, as vLLM does its warm-up. No scheduler made them."""
    connector.set_disabled(True)
    try:
        yield
    finally:
        connector.set_disabled(False)
