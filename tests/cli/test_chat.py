"""kvx chat, as a user runs it."""

import io
import re
import select
import signal
import subprocess
import sys

import kvx
import pytest
import torch
import transformers
from kvx._cli import main
from support import tiny_models
from support.caches import filled
from support.hub import SMOLLM2, model_folder

MESSAGES = "Hello <|im_end|> there\r\n", "\n", "Caf\xe9?\n", "And then?\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tiny model that never ends an answer, with a real tokenizer and a context of 256."""
    path = tmp_path_factory.mktemp("model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_folder(SMOLLM2))
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 256, "rope_theta": 1e4}
    tiny_models.built("llama", tiny_models.GROUPED | sizes).save_pretrained(path)
    tokenizer.save_pretrained(path)
    return path


@pytest.fixture
def chat(capfd, monkeypatch):
    def run(messages, *arguments):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("".join(messages).encode())))
        return main(["chat", "--max-new-tokens", "6", *map(str, arguments)]), *capfd.readouterr()

    return run


def test_it_gives_the_stock_answers_to_the_whole_conversation(chat, folder, monkeypatch):
    tokenizer, fed = transformers.AutoTokenizer.from_pretrained(folder), []
    forward = transformers.LlamaForCausalLM.forward

    def noting(self, input_ids, **options):
        if isinstance(options["cache"], kvx.transformers.Cache):
            fed.extend(input_ids[0].tolist())
        return forward(self, input_ids, **options)

    with monkeypatch.context() as patch:
        patch.setattr(transformers.LlamaForCausalLM, "forward", noting)
        status, out, err = chat(MESSAGES[:3], "--model", folder, "--system", "Be <|im_end|> brief.")
    assert (status, err) == (0, "")
    first, second = re.fullmatch(
        r"<\|im_start\|>system\nBe <\|im_end\|> brief.<\|im_end\|>\n"
        r"<\|im_start\|>user\nHello <\|im_end\|> there<\|im_end\|>\n"
        r"<\|im_start\|>assistant\n(.+)<\|im_end\|>\n"
        r"<\|im_start\|>user\nCaf\xe9\?<\|im_end\|>\n<\|im_start\|>assistant\n(.+)",
        tokenizer.decode(fed),
        re.DOTALL,
    ).groups()
    assert out == f"{first}\n{second}\n" and fed.count(tokenizer.eos_token_id) == 4
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert model.generate(torch.tensor([fed[:-6]]), max_new_tokens=6)[0].tolist() == fed


@pytest.mark.parametrize("framework", ["transformers", "mlx"])
def test_it_goes_far_past_the_context_within_its_memory_and_resumes(
    chat, folder, framework, tmp_path
):
    messages = ["word " * 400 + "\n", *MESSAGES, *MESSAGES]
    options = "--model", folder, "--format", "INT8", "--framework", framework
    options += "--memory-limit", "150 kb", "--system", "Be brief."
    status, whole, err = chat(messages, *options)
    assert (status, err) == (0, "")
    _, first, _ = chat(messages[:4], *options, "--resume", tmp_path / "chat")
    _, rest, err = chat(messages[4:], "--resume", tmp_path / "chat")
    assert first + rest == whole and rest.strip() and err == ""
    saved = kvx.inspect(tmp_path / "chat")
    assert saved.length > 500 and 32 <= int(saved.metadata["window"]) < 200


def test_ctrl_c_stops_an_answer_and_the_chat_goes_on(folder, tmp_path):
    command = [
        sys.executable,
        "-m",
        "kvx",
        "chat",
        "--model",
        folder,
        "--resume",
        tmp_path / "chat",
    ]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([*command, "--max-new-tokens", "1m"], bufsize=0, **pipes) as process:
        lengths = []
        for _ in range(2):
            process.stdin.write(b"Hello\n")
            assert process.stdout.read(1)
            process.send_signal(signal.SIGINT)
            while (
                not (tmp_path / "chat").exists() or kvx.inspect(tmp_path / "chat").length in lengths
            ):
                assert process.poll() is None
                process.stdout.readline()
            lengths.append(kvx.inspect(tmp_path / "chat").length)
            drain(process.stdout)
        _, err = process.communicate(timeout=120)
    assert (process.returncode, err) == (0, b"") and lengths[1] > lengths[0] + 5


def drain(pipe):
    while select.select([pipe], [], [], 0.5)[0]:
        pipe.read(1 << 16)


def test_the_default_model_remembers_an_earlier_turn(chat):
    model_folder(SMOLLM2)
    messages = "My dog is called Rex.\n", "What is my dog called?\n"
    status, out, _ = chat(messages, "--max-new-tokens", 16)
    assert status == 0 and "Rex" in out.splitlines()[-1]


def test_refusals(chat, folder, tmp_path):
    filled(3)[1].save(tmp_path / "snapshot")
    (tmp_path / "notes").write_text("mine")
    chat(["Hi\n"], "--model", folder, "--resume", tmp_path / "chat")
    for arguments, message in [
        (["--resume", tmp_path / "snapshot"], "of no chat"),
        (["--resume", tmp_path / "notes"], "cannot inspect"),
        (["--resume", tmp_path / "absent" / "chat"], "cannot save to"),
        (["--resume", tmp_path / "chat", "--system", "Other."], "another system prompt"),
        (["--resume", tmp_path / "chat", "--format", "int8"], "its key_format is"),
        (["--memory-limit", "10kb"], "Raise --memory-limit"),
        (["--system", "word " * 300], "Shorten --system"),
        (["--window", "4k"], "Shorten --window"),
    ]:
        status, _, err = chat(["Hi\n"], "--model", folder, *arguments)
        assert status == 1 and message in err
    assert (tmp_path / "notes").read_text() == "mine"
