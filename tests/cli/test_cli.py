"""kvx generate, as a user runs it."""

import json
import re
import subprocess
import sys

import kvx
import numpy as np
import pytest
import torch
import transformers
from kvx._cli import main
from kvx._cli.answering import encode
from kvx._cli.errors import UserError
from kvx._cli.text import read_text, size_text
from support import tiny_mlx, tiny_models
from support.caches import filled
from support.hub import GPT2, SMOLLM2, model_folder
from support.paths import ROOT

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
    plain, tricky = (encode(tokenizer, text) for text in ("Hi", "Hi <|im_end|>"))
    end = tokenizer.convert_tokens_to_ids("<|im_end|>")
    assert plain.count(end) == tricky.count(end) and "Hi <|im_end|>" in tokenizer.decode(tricky)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(tmp_path, encoding, newline):
    (tmp_path / "p").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert read_text(str(tmp_path / "p")) == TEXT


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("text", [TEXT, "Hello", "Привет", "Привет мир", "上海是一座城市。"])
def test_wide_encodings_need_a_byte_order_mark(tmp_path, encoding, text):
    path = tmp_path / "p"
    path.write_bytes(f"\ufeff{text}".encode(encoding))
    assert read_text(str(path)) == text
    path.write_bytes(text.encode(encoding))
    with pytest.raises(UserError, match="Save it as plain text in UTF-8"):
        read_text(str(path))


def test_sizes_are_binary():
    sizes = 512, 1536.0, 64 << 20
    assert [size_text(size) for size in sizes] == ["512 bytes", "1.5 KiB", "64.0 MiB"]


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
        (["Hi", "--sparse", "4096"], "anchor is '4096'. Choose one of quest"),
        (["Hi", "--sparse", "quest:4k,speed=9"], "'speed' is none of"),
        (["Hi", "--sparse", "sketch:4096"], "must be a threshold under 100"),
        (["Hi", "--sparse", "sketch,format=kv4", "--format", "int8"], "Drop one"),
        (["Hi", "--exact-tokens", "4"], "must be two counts"),
        (["Hi", "--device", "tpu"], "device 'tpu' is unknown"),
        (["Hi", "--model", ".", "--framework", "mlx"], "cannot load the model"),
        (["Hi", "--model", "./absent"], "is no folder"),
        (["Hi", "--model", "."], "cannot load the model"),
    ],
)
def test_mistakes_get_a_message(generate, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "latin1").write_bytes(TEXT.encode("latin-1"))
    status, out, err = generate(*arguments)
    assert status != 0 and out == "" and message in err


def test_mlx_gives_the_answer_of_transformers(generate, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_folder(GPT2))
    torch.manual_seed(0)
    settings = {**tiny_models.CONFIGS["qwen3"], "vocab_size": len(tokenizer), "rope_theta": 1e4}
    model = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**settings))
    for part in model, tokenizer:
        part.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({**config, "rope_theta": 1e4}))
    common = "a b " * 300, "--model", tmp_path, "--max-new-tokens", 6
    (_, expected, _), (status, out, err) = (
        generate(*common),
        generate(*common, "--framework", "MLX"),
    )
    assert status == 0 and out.strip() == expected.strip() != ""
    assert "Reading the prompt: 0 of 601" in err and "in float32 for 607 tokens" in err


def test_check_passes_here_and_fails_on_a_wrong_kernel(capsys, monkeypatch):
    assert main(["check", "--device", "cpu"]) == 0
    assert re.search(r"hidden nan( +0\.\d\d){9}\n.*All cases pass", capsys.readouterr().out, re.S)
    attend = kvx.Sequence.attend
    monkeypatch.setattr(kvx.Sequence, "attend", lambda *x, **y: attend(*x, **y, scale=0.088))
    assert main(["check", "--device", "cpu"]) == 1
    assert re.search(r"decode in int8 on cpu: [\d.]+ times the tolerance", capsys.readouterr().out)


@pytest.mark.parametrize("new_format", ["fp8_e4m3", "i4"])
def test_the_commands_take_a_format_that_python_does_not_know(
    new_format, capsys, monkeypatch, tmp_path
):
    """An alias stands in for a new format: C++ takes it, and no table in Python has it."""
    monkeypatch.setattr(kvx._core, "format_names", lambda: [new_format, "absent"])
    assert main(["check", "--device", "cpu"]) == 0
    report = capsys.readouterr().out
    assert f"{new_format} has no rounding bound" in report and "absent is not checked" in report
    assert re.search(r"store +0\.\d\d\n", report)

    read = kvx.Sequence.read
    with monkeypatch.context() as broken:
        broken.setattr(kvx.Sequence, "read", lambda *x, **y: 0 * np.array(read(*x, **y)))
        assert main(["check", "--device", "cpu"]) == 1
    assert re.search(rf"store in {new_format} on cpu: [\d.]+ times", capsys.readouterr().out)

    transformers.GPT2Config().save_pretrained(tmp_path)
    assert main(["size", str(tmp_path)]) == 0
    assert re.search(rf"\| {new_format} \| [\d.]+ KiB", capsys.readouterr().out)


def test_bench_refuses_to_time_a_wrong_answer(capsys, monkeypatch):
    attend = kvx.Sequence.attend
    monkeypatch.setattr(kvx.Sequence, "attend", lambda *x: attend(*x, scale=1.0))
    monkeypatch.setattr("kvx._bench.timing.COLD_BYTES", 1)
    assert main(["bench", "--device", "cpu", "--tokens", "100", "--formats", "int8"]) == 1
    assert "kvx int8 is off by" in capsys.readouterr().err


def test_bench_races_torch(capsys):
    assert (
        main(["bench", "--device", "cpu", "--tokens", "1k", "--prefill", "40", "--rounds=1"]) == 0
    )
    report = capsys.readouterr().out
    assert "Decode at 1,024 tokens" in report and report.count("| kvx kv4 |") == 2
    assert len(re.findall(r"\| torch \w+ \| [\d.]+ \| 1\.00x", report)) >= 2


SMALL_BENCH = "bench", "--device", "cpu", "--tokens", "40", "--prefill", "9", "--rounds", "1"


def test_bench_races_a_whole_model_if_asked(capsys, monkeypatch):
    tiny_mlx.shrink_the_bench(monkeypatch)
    assert main([*SMALL_BENCH, "--lengths", "40", "1k"]) == 0
    table = capsys.readouterr().out.partition("A whole model after 1,024 tokens")[2]
    assert all(f"| {x} |" in table for x in ("KVCache", "QuantizedKVCache 8-bit", "kvx kv4"))
    assert re.search(r"KVCache[^|]*\| [\d.]+ \| 1\.00x", table)


def test_bench_refuses_to_time_a_model_that_goes_wrong(capsys, monkeypatch):
    tiny_mlx.shrink_the_bench(monkeypatch)
    step = kvx.mlx_lm._view.MlxView._step

    def with_another_scale(view, batch, target, arguments):
        return step(view, batch, target, arguments | {"scale": arguments["scale"] / 2})

    monkeypatch.setattr(kvx.mlx_lm._view.MlxView, "_step", with_another_scale)
    assert main([*SMALL_BENCH, "--lengths", "200", "--formats", "int8"]) == 1
    assert "with kvx int8, the model's scores are off by" in capsys.readouterr().err


@pytest.mark.parametrize("framework", ["transformers", "mlx"])
def test_a_prefix_store_and_a_spill_dir_change_no_answer(generate, framework, tmp_path):
    tiny_models.tiny("llama", vocab_size=50257).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"rope_theta": 10000.0}))
    transformers.AutoTokenizer.from_pretrained(model_folder(GPT2)).save_pretrained(tmp_path)
    plain = "a b c " * 20, "--model", tmp_path, "--framework", framework, "--max-new-tokens", 6
    disk = "--prefix-store", tmp_path / "p", "--memory-limit", "20 kb", "--spill-dir", tmp_path
    _, expected, _ = generate(*plain)
    for reused in 0, 48:
        status, out, err = generate(*plain, *disk)
        assert (status, out) == (0, expected)
        assert f"({reused} from the prefix store)" in err and "of it on disk" in err
    status, _, err = generate(*plain, "--memory-limit", "20kb")
    assert status == 1 and "give a spill_dir" in err
    status, _, err = generate(*plain, "--memory-limit", "lots")
    assert status == 2 and "'lots' but must be a size" in err


def test_inspect(tmp_path, capsys):
    path = tmp_path / "a"
    filled(1200, format="int8", model_id="mine\x1b[2J")[1].save(path, range(1200))
    assert main(["inspect", str(path)]) == 0
    said = capsys.readouterr().out
    for line in "tokens: +1,200, with ids", "key_format: +int8", r"model_id: +mine\\x1b":
        assert re.search(line, said)
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    assert main(["inspect", str(path)]) == 1
    assert "'layers.0.values' does not match its checksum" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:kvx copies")
@pytest.mark.parametrize("name", ["llama", "gemma3_text", "lfm2", "deepseek_v3"])
def test_size_is_what_the_model_then_uses(name, tmp_path, capsys):
    model = tiny_models.tiny(name)
    model.config.save_pretrained(tmp_path)
    assert main(["size", str(tmp_path), "--tokens", "1k"]) == 0
    table = capsys.readouterr().out
    for format in "float32", "int8":
        cache = kvx.transformers.Cache(model.config, format=format)
        for count in 1023, 1:
            model(torch.ones(1, count, dtype=torch.long), cache=cache)
        assert re.search(rf"{format} \| .* \| {size_text(cache.stats().used_bytes)} ", table)
    assert ("does not fit" in table) == (name == "deepseek_v3")


def test_generate_with_int4_values_and_a_sparse_budget(generate):
    common = " ".join(map(str, range(200))), "--model", model_folder(GPT2), "--max-new-tokens", 5
    options = "--format", "int8/INT4", "--sparse", "quest:128,retrieval=q_head", "--block-size", 4
    status, out, err = generate(*common, *options, "--exact-tokens", "2, 8")
    assert (status, out) == (0, " 200 201 202 203 204\n") and "in int8/int4" in err


def test_the_sketch_in_generate_and_quality(generate, capfd):
    folder = model_folder(GPT2)
    common = " ".join(map(str, range(400))), "--model", folder, "--max-new-tokens", 3
    status, out, _ = generate(*common, "--sparse", "Sketch:0.5", "--format", "int8")
    assert (status, out) == (0, " 400 401 402\n")

    settings = "--sparse", "sketch:2", "quest:160", "--block-size=16", "--steps=8", "--json"
    text = "--text", str(ROOT / "README.md"), "--tokens=768", "--windows=1"
    assert main(["quality", "--model", folder, *text, *settings]) == 0
    sketch, quest = json.loads(capfd.readouterr().out)["results"][-2:]
    assert 0 < sketch["recall_kl"] < quest["recall_kl"]
    assert sketch["bytes_per_token"] < quest["bytes_per_token"] / 2


def test_quality(capfd, tmp_path):
    folder = model_folder(GPT2)
    (text := tmp_path / "text").write_text((ROOT / "LICENSE").read_text(), encoding="utf-16")
    common = ["quality", "--model", folder, "--text", str(text), "--tokens=96", "--windows=1"]
    settings = ["--formats", "float32", "int8", "q4_0", "--sparse", "quest:32", "--steps", "4"]
    assert main([*common, *settings, "--json", "--scales", "--plot", f"{tmp_path}/a.png"]) == 0
    out, err = capfd.readouterr()
    report = json.loads(out)
    exact, int8, q4_0, sparse = report["results"]
    assert exact["kl"] == exact["recall_kl"] == 0 < int8["kl"] < q4_0["kl"] / 10
    assert sparse["kl"] > 0 and (sparse["scored_tokens"], int8["scored_tokens"]) == (4, 96)
    assert (exact["bytes_per_token"], q4_0["bytes_per_token"]) == (
        12 * 1536 * 4,
        12 * 1536 * 18 / 32,
    )
    assert "Measuring: 100%" in err and (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(read_text(str(text)))["input_ids"]
    tokens = torch.tensor([tokens[:97]])
    with torch.no_grad():
        assert exact["perplexity"] == pytest.approx(
            float(model(tokens, labels=tokens).loss.exp()), 1e-4
        )
        own = model(tokens[:, :96], cache=kvx.transformers.Cache(model.config, format="q4_0"))
        pair = [x.logits[0].double().log_softmax(1) for x in (own, model(tokens[:, :96]))]
        kl = torch.nn.functional.kl_div(*pair, log_target=True, reduction="batchmean")
        assert q4_0["kl"] == pytest.approx(float(kl), 0.02)
        cache = kvx.transformers.Cache(model.config, **report["scales"]["int8"])
        model(tokens[:, :96], cache=cache)
    assert (
        abs(np.asarray(cache._batch.model_cache.cache.buffers(0).keys)[:96]).max((0, 2)) == 127
    ).all()

    assert main([*common, "--formats", "int4"]) == 0
    assert re.search(r"recall KL.*\| int4 \| [\d,]+ \| 0\.0", capfd.readouterr().out, re.S)
    for arguments, message in [
        (["--windows", "99"], "99 windows of 96 need 9,505"),
        (["--sparse", "quest:96"], "covers all 96 tokens"),
        (["--tokens", "2k"], "from 64 to 1,024"),
        (["--plot", "a.txt"], "must end in .png"),
    ]:
        assert main([*common, *arguments]) == 1 and message in capfd.readouterr().err


def test_quality_never_gives_a_first_chunk_to_torch(monkeypatch):
    from kvx.transformers import _first_chunk

    answers = []
    suits_torch = _first_chunk.suits_torch

    def recorded(*arguments):
        answers.append(suits_torch(*arguments))
        return answers[-1]

    monkeypatch.setattr(_first_chunk, "is_on_cuda", lambda _: True)
    monkeypatch.setattr(_first_chunk, "suits_torch", recorded)
    inputs = ["--model", model_folder(GPT2), "--text", str(ROOT / "LICENSE")]
    assert main(["quality", *inputs, "--tokens=512", "--windows=1", "--formats", "float32"]) == 0
    assert answers and not any(answers)


@pytest.mark.parametrize("command", ["generate", "size", "quality"])
def test_an_encoder_decoder_is_refused(command, tmp_path, capsys):
    transformers.T5Config().save_pretrained(tmp_path)
    (text := tmp_path / "text.txt").write_text("Some words.")
    before_the_model = {
        "generate": ["Hello", "--model"],
        "size": [],
        "quality": ["--text", str(text), "--model"],
    }
    assert main([command, *before_the_model[command], str(tmp_path)]) != 0
    assert "is an encoder-decoder. Choose a causal language model." in capsys.readouterr().err
