"""conda-forge's llama.cpp under kvx run, with a tiny random model."""

import contextlib
import json
import os
import re
import subprocess
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import kvx
import numpy as np
import pytest
from support.ggml_releases import KVX_RUN, PREBUILT_LLAMA, conda_prefix, tiny_model
from support.native import on_x86_linux
from support.servers import free_ports

pytestmark = [pytest.mark.ci, on_x86_linux]
PROMPTS = [np.random.default_rng(n).integers(4, 512, n).tolist() for n in (200, 150, 7)]


@pytest.fixture(scope="module")
def programs():
    return conda_prefix(PREBUILT_LLAMA) / "bin"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


def bench(programs, model, *options, launcher=KVX_RUN, variables=()):
    command = *launcher, programs / "llama-bench", "-m", model, "-p", "8", "-n", "2", "-r", "1"
    environment = os.environ | dict(variables)
    done = subprocess.run([*command, *options], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    return [line for line in done.stderr.splitlines() if line.startswith("kvx")]


def test_it_says_why_it_went_unused(programs, model):
    assert "no flash attention ran on the CPU" in bench(programs, model, "-fa", "0")[-1]
    said = bench(programs, model, "-fa", "1", "-ctk", "q5_1")
    assert "its cache is q5_1" in said[1] and "serves none of this model's attention" in said[-1]


def test_ggmls_own_variable_loads_the_plugin(programs, model):
    variables = {"GGML_BACKEND_PATH": kvx.get_plugin("ggml"), "KVX_GGML_VERBOSE": "1"}
    said = bench(programs, model, "-fa", "1", launcher=(), variables=variables)
    assert re.fullmatch(r"kvx: served [1-9]\d* attention nodes, and left 0 to ggml.", said[-1])


@contextlib.contextmanager
def server(launcher, program, folder, *options):
    """Yields a function that posts to a server on loopback. Its log is folder / "log"."""
    address = f"http://127.0.0.1:{(port := free_ports(1)[0])}"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(path, **fields):
        with direct.open(f"{address}{path}", json.dumps(fields).encode(), timeout=60) as answer:
            return json.load(answer)

    command = *launcher, program, "--host", "127.0.0.1", "--port", str(port), *options
    with open(folder / "log", "w") as log, subprocess.Popen(command, stderr=log) as process:
        try:
            while not is_healthy(direct, address):
                assert process.poll() is None, (folder / "log").read_text()
                time.sleep(0.05)
            yield post
        finally:
            process.terminate()
    assert process.returncode == 0


def is_healthy(opener, address):
    with contextlib.suppress(urllib.error.URLError), opener.open(f"{address}/health"):
        return True
    return False


def log_probabilities(post, slot, prompt, count):
    """Returns those of the likeliest tokens at each step. The answer must repeat one word."""
    fields = {"logit_bias": [[9, 1000]], "n_probs": 5, "temperature": 0, "n_keep": 4}
    answer = post("/completion", prompt=prompt, id_slot=slot, n_predict=count, **fields)
    steps = [[x["logprob"] for x in y["top_logprobs"]] for y in answer["completion_probabilities"]]
    assert len(steps) == count
    return np.array(steps), answer


def conversation(post):
    """Three slots at once, of which one overflows, and a slot that is saved and restored."""
    with ThreadPoolExecutor(3) as pool:
        counts = 90, 30, 30
        answers = list(pool.map(log_probabilities, [post] * 3, range(3), PROMPTS, counts))
    assert post("/slots/1?action=save", filename="slot")["n_saved"] > 150
    post("/slots/1?action=erase")
    post("/slots/2?action=restore", filename="slot")
    answers.append(log_probabilities(post, 2, [*PROMPTS[1], 20, 21], 5))
    assert answers[-1][1]["timings"]["prompt_n"] == 2
    return [steps for steps, _ in answers], answers[0][1]["truncated"]


@pytest.mark.parametrize("is_unified", [False, True])
def test_a_server_with_slots_a_context_shift_and_a_saved_slot(
    is_unified, programs, model, tmp_path
):
    # Without one cache for all, each slot has 256 cells, which the first overflows.
    options = "-m", model, "-c", "768", "-np", "3", *["--kv-unified"] * is_unified, "-t", "2"
    options += "--context-shift", "--slot-save-path", tmp_path, "--cache-ram", "0", "--no-webui"
    results = []
    # The reference is the plain softmax, as ggml's flash attention may add values in float16.
    for launcher, flash in ((), "off"), (KVX_RUN, "auto"):
        with server(launcher, programs / "llama-server", tmp_path, *options, "-fa", flash) as post:
            steps, was_shifted = conversation(post)
        results.append(steps)
        assert was_shifted != is_unified
    log = (tmp_path / "log").read_text()
    assert re.search(r"kvx: served \d{3,} attention nodes, and left 0", log)
    assert "kvx was not used" not in log
    for stock, served in zip(*results, strict=True):
        np.testing.assert_allclose(served, stock, atol=0.005)
