"""When a test that needs a pretrained model skips, and when it fails. The hub is on loopback."""

import http.server
import socket
import threading

import pytest
from huggingface_hub.errors import LocalEntryNotFoundError
from support.hub import model_folder

# A skip must be caught like any other outcome, or it would skip these tests too.
OUTCOMES = pytest.skip.Exception, pytest.fail.Exception, Exception


@pytest.fixture
def outcome(tmp_path):
    """Returns a function that asks the hub at a port for a model, and returns what that raises."""

    def ask(port, name="some/model"):
        with pytest.raises(OUTCOMES) as caught:
            model_folder(name, endpoint=f"http://127.0.0.1:{port}", cache_dir=tmp_path, token=False)
        return caught.value

    return ask


@pytest.fixture
def hub(request, monkeypatch):
    """Serves one status, with a body that is no JSON, and returns the port."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(request.param)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server.server_port
        server.shutdown()


@pytest.fixture
def closed_port():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield unheard.getsockname()[1]


@pytest.mark.parametrize("hub", [401, 403, 404], indirect=True)
def test_a_refusal_skips_even_in_ci(hub, outcome, monkeypatch):
    monkeypatch.setenv("CI", "true")
    error = outcome(hub)
    assert isinstance(error, pytest.skip.Exception) and "the hub refused some/model" in str(error)


@pytest.mark.parametrize(
    ("hub", "expected"),
    [(400, LocalEntryNotFoundError), (500, LocalEntryNotFoundError), (200, ValueError)],
    indirect=["hub"],
)
def test_a_broken_hub_fails_even_outside_ci(hub, expected, outcome, monkeypatch):
    monkeypatch.delenv("CI", raising=False)
    assert isinstance(outcome(hub), expected)


def test_a_mistake_in_the_test_fails(closed_port, outcome):
    assert isinstance(outcome(closed_port, "not/a/model/name"), ValueError)


@pytest.mark.parametrize("offline_mode", [False, True])
@pytest.mark.parametrize("in_ci", [False, True])
def test_no_network_skips_only_outside_ci(closed_port, outcome, in_ci, offline_mode, monkeypatch):
    monkeypatch.setenv("CI", "true" if in_ci else "")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", offline_mode)
    error = outcome(closed_port)
    assert isinstance(error, pytest.fail.Exception if in_ci else pytest.skip.Exception)
    assert "needs the network" in str(error)
