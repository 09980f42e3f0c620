"""The script and the commands of docs/walkthrough.rst, as they stand there."""

import os
import re
import sys
import textwrap
from pathlib import Path

import pytest
import torch

from tests.programs import Program

PAGE = (Path(__file__).parents[2] / "docs" / "walkthrough.rst").read_text()


def blocks(language):
    found = re.findall(rf"code(?:-block)?:: {language}\n\n((?:    .*\n|\n)+)", PAGE)
    return [textwrap.dedent(block).strip("\n") for block in found]


def save_tiny_model(folder):
    """Without dropout, whose masks would depend on the number of ranks."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.WordLevel({str(n): n for n in range(50)}, unk_token="0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="0").save_pretrained(folder)
    sizes = {"vocab_size": 50, "n_positions": 64, "n_embd": 16, "n_layer": 1, "n_head": 2}
    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    config = GPT2Config(**sizes, **dropouts, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(config).save_pretrained(folder)


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_walkthrough(tmp_path):
    from safetensors.torch import load_file

    def shell(command):
        variables = {"MODEL": "tiny", "SMALL_MODEL": "tiny", "HF_HUB_OFFLINE": "1"}
        variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        variables.update(PET_LOCAL_ADDR="127.0.0.1", CUDA_VISIBLE_DEVICES="")
        words = ["sh", "-c", command + " --use_cpu" * ("finetune.py" in command)]
        with Program(words, tmp_path, **variables) as program:
            assert program.wait(500) == 0, program.output
        return program.output

    def change(folder):
        weights = load_file(tmp_path / folder / "model.safetensors")
        return torch.cat([(weights[name] - start[name]).flatten() for name in start])

    torch.manual_seed(0)
    save_tiny_model(tmp_path / "tiny")
    start = load_file(tmp_path / "tiny" / "model.safetensors")
    (tmp_path / "finetune.py").write_text(*blocks("python"))
    (tmp_path / "text.txt").write_text(" ".join(map(str, torch.randint(50, [64 * 160]).tolist())))
    estimate, compare, train, resume, load, _ = blocks("sh")

    assert blocks("text")[0] in shell(estimate)
    assert "The runs agree" in shell(compare)
    assert re.search("sharded AdamW .* over 4 ranks", shell(train))
    assert re.search("sharded AdamW .* over 2 ranks", shell(resume))
    assert not (tmp_path / "second" / "checkpoint-20").exists()  # so it did not start over
    shell(load)
    shell(train.removeprefix("zero1-optim run --require").replace("first", "plain"))
    assert change("plain").abs().max() > 1e-4
    for folder in ("first", "second"):
        assert (change(folder) - change("plain")).norm() < 1e-3 * change("plain").norm()
