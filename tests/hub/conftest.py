import os
import socket
import threading
from http.server import ThreadingHTTPServer

import huggingface_hub
import pytest
from huggingface_hub import constants
from transformers import modeling_flash_attention_utils
from transformers.integrations import deepgemm, hub_kernels, sonicmoe

from fleetlm.hub_kernels.hub import attention
from tests.hub.stand_ins import SOURCES, HubHandler, write_repository


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    """An empty Hub on loopback, which is all that the test can reach, and an empty kernel cache."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), HubHandler)
    server.repositories, server.trusted, server.requests = {}, {"kernels-community"}, []
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    endpoint, resolve = f"http://127.0.0.1:{server.server_port}", socket.getaddrinfo

    def only_the_stand_in(host, port, *args, **kwargs):
        assert (host, port) == server.server_address
        return resolve(host, port, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", only_the_stand_in)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("KERNELS_CACHE", str(tmp_path / "kernel-cache"))
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(modeling_flash_attention_utils, "_loaded_implementation", None)
    huggingface_hub.close_session()
    yield server
    attention._fetch.cache_clear()
    huggingface_hub.close_session()
    server.shutdown()
    server.server_close()


@pytest.fixture
def local_kernels(monkeypatch, tmp_path):
    """Points `kernels` at a local stand-in for each repository, and lets Transformers load them without a GPU."""
    folders = {name: write_repository(tmp_path / name, source) for name, source in SOURCES.items()}
    monkeypatch.setenv("LOCAL_KERNELS", ":".join(f"{name}={folder}" for name, folder in folders.items()))
    monkeypatch.setattr(sonicmoe, "is_sonicmoe_loadable", lambda raise_error: True)
    monkeypatch.setattr(deepgemm, "is_deepgemm_loadable", lambda raise_error: True)
    monkeypatch.setattr(deepgemm, "is_sm100", lambda: False)
    monkeypatch.setattr(sonicmoe, "_SONICMOE", None)
    monkeypatch.setattr(deepgemm, "_DEEPGEMM", None)
    yield
    for name in ("sonic-moe", "deep-gemm"):
        hub_kernels._KERNEL_MODULE_MAPPING.pop(name, None)
