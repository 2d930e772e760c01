import json

from model_configs import write_config

from roofcast.cli.app import main


def test_json_has_the_sizes(capsys):
    assert main(["model", "Llama-3.1-8B", "--context", "1024", "--kv-dtype", "fp8", "--json"]) == 0
    answer = json.loads(capsys.readouterr().out)
    expected = {"params_total": 8_030_261_248, "weight_bytes": 16_060_522_496, "kv_bytes": 2**26, "estimated": False}
    assert answer.items() >= expected.items()


def test_the_table_shows_layers_and_names_its_units(capsys):
    assert main(["model", "gpt-oss-20b"]) == 0
    out = capsys.readouterr().out
    assert "window of 128" in out
    assert "4 of 32 experts" in out
    assert "13.8 GB = 12.8 GiB" in out


def test_a_context_beyond_the_trained_length_is_answered_with_a_warning(capsys):
    assert main(["model", "Llama-2-7b", "--context", "32768"]) == 0
    out, err = capsys.readouterr()
    assert "17,179,869,184 bytes" in out
    assert "beyond the trained length of 4,096" in err


def test_an_estimate_says_so_and_names_from_the_file_stay_text(tmp_path, capsys):
    assert main(["model", str(write_config(tmp_path, model_type="[red]\x1b[2Jnovel"))]) == 0
    out, err = capsys.readouterr()
    assert "(estimated" in out
    assert "[red]" in err
    assert "\x1b" not in out + err


def test_a_failing_case_does_not_stop_the_rest(tmp_path, capsys):
    (cases := tmp_path / "cases.csv").write_text("model,context\nqwen3-4bb,1\nQwen3-4B,0\nQwen3-4B,1\n")
    main(["model", "--cases", str(cases), "--json"])
    typo, zero, good = json.loads(capsys.readouterr().out)
    assert "Did you mean" in typo["error"]
    assert "--context" in zero["error"]
    assert good["kv_bytes"] == 147_456
