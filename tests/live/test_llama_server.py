"""`bench` against a real llama-server, from LLAMA_SERVER or the PATH, with a tiny model of random weights."""

import json
import os
import shutil

import gguf
import numpy as np
import pytest
from real_vllm import serving

from roofcast.cli.app import main
from roofcast.roofline import api

PROGRAM = os.environ.get("LLAMA_SERVER") or shutil.which("llama-server")
pytestmark = pytest.mark.skipif(not PROGRAM, reason="needs llama-server, which .ci/run installs")

WIDTH, LAYERS, WORDS = 128, 2, 600
SPECIAL = {"<unk>": gguf.TokenType.UNKNOWN, "<s>": gguf.TokenType.CONTROL, "</s>": gguf.TokenType.CONTROL}
VOCABULARY = {
    **SPECIAL,
    **{f"<0x{byte:02X}>": gguf.TokenType.BYTE for byte in range(256)},
    **{f"\N{LOWER ONE EIGHTH BLOCK}{word}": gguf.TokenType.NORMAL for word in range(WORDS)},
}


@pytest.fixture
def model(tmp_path):
    writer, random = gguf.GGUFWriter(path := tmp_path / "tiny.gguf", "llama"), np.random.default_rng(0)
    sizes = {"context_length": 4096, "embedding_length": WIDTH, "feed_forward_length": WIDTH, "block_count": LAYERS}
    for name, size in (sizes | {"attention.head_count": 2, "attention.head_count_kv": 2}).items():
        writer.add_uint32(f"llama.{name}", size)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(VOCABULARY))
    writer.add_token_types(list(VOCABULARY.values()))
    writer.add_token_scores([0.0] * len(VOCABULARY))
    rows = {"token_embd": len(VOCABULARY), "output": len(VOCABULARY)}
    parts = "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"
    for name, count in (rows | {f"blk.{layer}.{part}": WIDTH for layer in range(LAYERS) for part in parts}).items():
        weights = random.normal(0, 0.1, (count, WIDTH)).astype(np.float16)
        if name == "output":  # a lone byte is not UTF-8, and the server fails a reply that holds one
            weights[:-WORDS] = 0
        writer.add_tensor(f"{name}.weight", weights)
    for name in ("output", *(f"blk.{layer}.{part}" for layer in range(LAYERS) for part in ("attn", "ffn"))):
        writer.add_tensor(f"{name}_norm.weight", np.ones(WIDTH, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize(("flags", "context"), [(["-np", 2, "--metrics"], 1024), (["-lv", 4], 2048)])
def test_it_is_read_loaded_and_fitted(model, tmp_path, capsys, flags, context):
    """Without -np, four slots share the pool, which only the log shows."""
    with serving([PROGRAM, "-m", model, "-t", 1, "-c", 2048, *flags], tmp_path, 120) as server:
        code = main(
            ["bench", server.url, "--gpu", "l4", "--duration", "5s", "--log", str(server.log), "--fit", "--json"]
        )
    out, err = capsys.readouterr()
    assert code == 1, err  # a CPU is well short of any card
    found = json.loads(out)
    facts = [found["server"][name] for name in ("engine", "model", "max_model_len", "kv_pool_tokens")]
    assert facts == ["llama.cpp", str(model), context, 2048]
    assert [run.failed for run in api.read_runs(found["runs_file"])] == [0] * len(found["runs"])
    assert found["fit"]["error_left_out"]["tpot_ms"] < found["fit"]["error_shipped"]["tpot_ms"]
