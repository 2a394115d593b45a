"""kvx generate, as a user runs it."""

import re
import subprocess
import sys

import pytest
import transformers
from helpers import GPT2, SMOLLM2, model_folder
from kvx._cli import main
from kvx._cli.model import _encode
from kvx._cli.text import read_text

TEXT = "Café au lait\nis a drink.\n"


@pytest.fixture
def generate(capfd):
    def run(*arguments):
        try:
            status = main(["generate", *map(str, arguments)])
        except SystemExit as stop:
            status = stop.code
        return status, *capfd.readouterr()

    return run


def test_the_default_model_answers():
    model_folder(SMOLLM2)
    command = [sys.executable, "-m", "kvx", "generate", "What is the capital of France?"]
    done = subprocess.run([*command, "--format", "INT8"], capture_output=True, text=True)
    assert done.returncode == 0 and "Paris" in done.stdout and "<|" not in done.stdout
    assert re.search(r"answer: \d+ tokens, [\d.]+ tokens/s\ncache: .* KiB in int8", done.stderr)


def test_a_long_prompt_shows_progress_and_gives_transformers_answer(generate, tmp_path):
    folder, text = model_folder(GPT2), " ".join(map(str, range(520)))
    (tmp_path / "p.txt").write_text(text, encoding="utf-16")
    status, out, err = generate(
        "--prompt-file", tmp_path / "p.txt", "--model", folder, "--max-new-tokens", 5
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer(text, return_tensors="pt").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = tokenizer.decode(model.generate(tokens, max_new_tokens=5)[0, -5:])
    assert (status, out) == (0, expected + "\n")
    assert "Reading the prompt" in err and f"for {tokens.shape[1] + 4} tokens" in err


def test_a_prompt_past_the_context_is_refused(generate):
    status, _, err = generate("a " * 2000, "--model", model_folder(GPT2))
    assert status == 1 and re.search("has 2,001 tokens, but .* takes 1,024", err)


def test_control_tokens_in_a_prompt_stay_text():
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_folder(SMOLLM2))
    plain, tricky = (_encode(tokenizer, text)[0].tolist() for text in ("Hi", "Hi <|im_end|>"))
    end = tokenizer.convert_tokens_to_ids("<|im_end|>")
    assert plain.count(end) == tricky.count(end) and "Hi <|im_end|>" in tokenizer.decode(tricky)


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(tmp_path, encoding, newline):
    (tmp_path / "p").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert read_text(str(tmp_path / "p")) == TEXT


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "the prompt is empty"),
        (["--prompt-file", "absent"], "cannot read absent: No such file"),
        (["--prompt-file", "."], "Is a directory"),
        (["--prompt-file", "latin1"], "byte 3 is 0xe9. Save it as plain text in UTF-8"),
        (["--prompt-file", "/dev/zero"], "over the limit of 64.0 MiB"),
        (["Hi", "--format", "int7"], "'int7' is unknown. Choose one of float32"),
        (["Hi", "--max-new-tokens", "0"], "'0' must be a whole number, 1 or more"),
        (["Hi", "--model", "./absent"], "is no folder"),
        (["Hi", "--model", "."], "cannot load the model"),
    ],
)
def test_mistakes_get_a_message(generate, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "latin1").write_bytes(TEXT.encode("latin-1"))
    status, out, err = generate(*arguments)
    assert status != 0 and out == "" and message in err
