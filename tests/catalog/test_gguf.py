"""GGUF files as the gguf package writes them, and llama.cpp's rules."""

import shlex

import gguf
import numpy as np
import pytest

from roofcast.roofline import api

HIDDEN, FFN, VOCAB, LAYERS = 256, 512, 1024, 2
MATRICES = {
    "attn_q": (HIDDEN, HIDDEN),
    "attn_k": (128, HIDDEN),
    "attn_v": (128, HIDDEN),
    "attn_output": (HIDDEN, HIDDEN),
    "ffn_gate": (FFN, HIDDEN),
    "ffn_up": (FFN, HIDDEN),
    "ffn_down": (HIDDEN, FFN),
}
IN_MATRICES = LAYERS * sum(rows * columns for rows, columns in MATRICES.values())
IN_NORMS = (2 * LAYERS + 1) * HIDDEN


def write(path, architecture="llama", **splitting):
    writer, q4 = gguf.GGUFWriter(path, architecture, **splitting), gguf.GGMLQuantizationType.Q4_0
    writer.add_block_count(LAYERS)
    writer.add_context_length(4096)
    writer.add_embedding_length(HIDDEN)
    writer.add_feed_forward_length(FFN)
    writer.add_head_count(4)
    writer.add_head_count_kv(2)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_0)
    writer.add_tensor("token_embd.weight", np.zeros((VOCAB, HIDDEN), np.float16))
    writer.add_tensor("output_norm.weight", np.zeros(HIDDEN, np.float32))
    for layer in range(LAYERS):
        for name, shape in MATRICES.items():
            writer.add_tensor(
                f"blk.{layer}.{name}.weight", gguf.quantize(np.zeros(shape, np.float32), q4), raw_dtype=q4
            )
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.zeros(HIDDEN, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("splitting", [{}, {"split_max_tensors": 8}])
def test_a_file_is_sized_from_its_header(tmp_path, splitting):
    write(tmp_path / "tiny.gguf", **splitting)
    model = api.load_model(str(max(tmp_path.glob("*.gguf"))))
    assert (model.precision, model.estimated, model.max_context) == ("q4_0", None, 4096)
    assert model.params_total == IN_MATRICES + IN_NORMS + VOCAB * HIDDEN
    assert api.size_model(model, 100, "fp16").weight_bytes == IN_MATRICES * 18 // 32 + 4 * IN_NORMS + 2 * VOCAB * HIDDEN
    assert model.kv_bytes(100, "fp16") == 100 * LAYERS * 2 * 128 * 2


def test_an_unknown_architecture_is_an_estimate(tmp_path):
    assert "novel" in api.load_model(str(write(tmp_path / "tiny.gguf", "novel"))).estimated


@pytest.mark.parametrize("kept", [0, 3, 30, 600, 100_000])
def test_a_cut_file_is_refused(tmp_path, kept):
    path = write(tmp_path / "tiny.gguf")
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(api.InputError, match="Download it again"):
        api.load_model(str(path))


def test_a_missing_shard_is_named(tmp_path):
    write(tmp_path / "tiny.gguf", split_max_tensors=8)
    max(tmp_path.glob("*.gguf")).unlink()
    with pytest.raises(api.InputError, match=r"00003-of-00003\.gguf is missing"):
        api.load_model(str(min(tmp_path.glob("*.gguf"))))


def test_a_file_is_planned_for_llama_cpp_with_a_context_for_each_slot(tmp_path):
    path = str(write(tmp_path / "my model.gguf"))
    result = api.solve(api.Job.of(path, concurrency=3, kv_dtype="int8"), "rtx-4090").plan
    assert shlex.split(result.launch.command)[:9] == [
        "llama-server",
        "-m",
        path,
        "-ngl",
        "all",
        "-c",
        "12288",
        "-np",
        "3",
    ]
    assert "-ctk q8_0 -ctv q8_0" in result.launch.command
    with pytest.raises(api.InfeasibleError, match=r"--engine llama\.cpp"):
        api.solve(api.Job.of(path, engine="vllm"), "rtx-4090")


@pytest.mark.parametrize(("kind", "gib"), [("q2_k", 2.95), ("q4_k_m", 4.58), ("q6_k", 6.14), ("q8_0", 7.95)])
def test_a_type_gives_the_size_that_llama_cpp_reports_for_llama_3_1_8b(kind, gib):
    assert api.load_model("Llama-3.1-8B", kind).weight_bytes / 2**30 == pytest.approx(gib, rel=0.02)


def test_more_cards_give_llama_cpp_memory_but_no_speed():
    one, two = (api.solve(api.Job.of("Qwen3-32B", weights="q4_k_m", pp=n), "l40s").plan for n in (1, 2))
    assert two.memory.weight_bytes == pytest.approx(one.memory.weight_bytes / 2, rel=0.05)
    assert one.tpot_ms.mean <= two.tpot_ms.mean < 1.1 * one.tpot_ms.mean
