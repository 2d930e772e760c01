"""Reads the user's own `vllm serve` or SGLang command as options. It is split into words, and never run."""

import json
import re
import shlex
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any

from ...catalog.errors import InputError
from ..engines.setup import Setup
from ..options import Flag, options_of
from .engine_flags import EngineFlags

Words = dict[str, str | None]  # each flag's value, or None if it is bare

_PROGRAMS = {
    r"(.*/)?vllm serve": "vllm",
    r"-m vllm\.entrypoints\.openai\.api_server": "vllm",
    r"-m sglang\.launch_server": "sglang",
    r"(.*/)?sglang serve": "sglang",
}
_OPTIONS = options_of(Setup) | options_of(EngineFlags)
_FIELDS = {
    flag: field
    for field, flags in {
        "tp": ("-tp", "--tp", "--tp-size", "--tensor-parallel-size"),
        "pp": ("-pp", "--pp-size", "--pipeline-parallel-size"),
        "data_parallel_size": ("-dp", "--dp", "--dp-size", "--data-parallel-size"),
        "attn_dp_size": ("--attn-dp-size",),
        "ep_size": ("--ep", "--ep-size", "--expert-parallel-size"),
        "expert_parallel": ("-ep", "--enable-expert-parallel"),
        "kv_dtype": ("--kv-cache-dtype",),
        "kv_offload": ("--kv-offloading-size",),
        "memory_fraction": ("--gpu-memory-utilization", "--mem-fraction-static"),
        "max_model_len": ("--max-model-len", "--context-length"),
        "max_num_seqs": ("--max-num-seqs", "--max-running-requests"),
        "max_num_batched_tokens": ("--max-num-batched-tokens", "--chunked-prefill-size"),
        "kv_pool_tokens": ("--max-total-tokens",),
        "state_ratio": ("--mamba-full-memory-ratio",),
        **{
            name: _OPTIONS[name].flags
            for name in (
                "language_model_only", "enforce_eager", "no_async_scheduling", "no_prefix_caching", "api_server_count",
                "stream_interval",
            )
        },
    }.items()
    for flag in flags
}  # fmt: skip
_DEFAULTS = "--enable-prefix-caching", "--enable-chunked-prefill", "--async-scheduling", "--no-enforce-eager"
_SGLANG_METHODS = {"EAGLE": "mtp", "NEXTN": "mtp", "EAGLE3": "eagle3", "STANDALONE": "draft", "NGRAM": "ngram"}
_SHELL_OPERATOR = re.compile(r"\d?[|&;<>].*")
_FLAG = re.compile(r"--?[A-Za-z][\w.-]*")


def with_serve_command(model: str | None, options: dict[str, Any]) -> tuple[str | None, dict[str, Any], list[str]]:
    """The model and options with what `serve_command` adds to them, and the names of the flags that it ignores.

    The value of an ignored flag is never repeated, since it may be a key.
    """
    options = dict(options)
    if not (command := options.pop("serve_command", None)):
        return model, options, []
    engine, arguments = _split(command)
    named, flags = _flags(arguments)
    if "--config" in flags:
        raise InputError("--serve-command does not read the file after --config. Write its settings as flags.")
    named = flags.pop("--model", None) or flags.pop("--model-path", None) or named
    if "--enable-dp-attention" in flags:
        del flags["--enable-dp-attention"]
        flags["--attn-dp-size"] = next((flags.pop(each) for each in ("--dp", "--dp-size") if each in flags), "1")
    found = {"engine": engine, **_weights(flags), **_speculation(flags), **dict(_plain(flags))}
    ignored = [flag for flag in flags if flag not in _FIELDS and flag not in _DEFAULTS]
    return model or named, found | {name: value for name, value in options.items() if value is not None}, ignored


def _split(command: str) -> tuple[str, list[str]]:
    """The engine, and the words between its program and any pipe or redirection."""
    try:
        words = shlex.split(re.sub(r"\\\r?\n", " ", command), comments=True)
    except ValueError:
        raise InputError("--serve-command has a quotation that is never closed. Quote the whole command.") from None
    for place in range(len(words)):
        for program, engine in _PROGRAMS.items():
            if re.fullmatch(program, " ".join(words[place : place + 2])):
                return engine, list(takewhile(lambda word: not _SHELL_OPERATOR.fullmatch(word), words[place + 2 :]))
    raise InputError("--serve-command must hold `vllm serve` or `python -m sglang.launch_server`, and its flags.")


def _flags(words: Sequence[str]) -> tuple[str | None, Words]:
    """The model that comes before any flag, and the flags. Both engines take `_` for `-`, and `=` for a space."""
    flags: Words = {}
    model, last = None, None
    for word in words:
        name, is_joined, value = word.partition("=")
        if _FLAG.fullmatch(name):
            flags[last := name.replace("_", "-")] = value if is_joined else None
        elif last is None:
            model = word
        elif flags[last] is None:
            flags[last] = word
    return model, flags


def _plain(flags: Words) -> Iterator[tuple[str, Any]]:
    for flag, text in flags.items():
        if name := _FIELDS.get(flag):
            yield name, isinstance(_OPTIONS[name], Flag) or _parsed(name, flag, text)


def _parsed(name: str, flag: str, text: object) -> Any:
    try:
        return _OPTIONS[name].parse(str(text or ""))
    except ValueError as error:
        raise InputError(f"{flag} in --serve-command: {error}") from None


def _weights(flags: Words) -> dict[str, Any]:
    """FP8 is made while loading. Any other method only names what the checkpoint already is."""
    methods = [flags.pop(flag) for flag in ("--quantization", "-q") if flags.get(flag) == "fp8"]
    return {"weights": "fp8"} if methods else {}


def _speculation(flags: Words) -> dict[str, Any]:
    if text := flags.pop("--speculative-config", None):
        try:
            config = dict(json.loads(text))
        except (ValueError, TypeError, RecursionError):
            raise InputError("--speculative-config in --serve-command is not a JSON object. Quote it.") from None
        method, drafter = str(config.get("method") or "draft"), config.get("model")
        method, tokens = "mtp" if method.endswith("mtp") else method, config.get("num_speculative_tokens")
    elif algorithm := flags.pop("--speculative-algorithm", None):
        method, drafter = (
            _SGLANG_METHODS.get(algorithm.upper(), algorithm),
            flags.pop("--speculative-draft-model-path", None),
        )
        checked = flags.pop("--speculative-num-draft-tokens", None)
        tokens = checked and _parsed("draft_tokens", "--speculative-num-draft-tokens", checked) - 1
    else:
        return {}
    method = _parsed("speculative", "The method of speculation", method)
    return {
        "speculative": method,
        "draft_model": str(drafter) if drafter and method in ("draft", "eagle3") else None,
        "draft_tokens": _parsed("draft_tokens", "The number of speculative tokens", tokens) if tokens else None,
    }


def about_ignored(flags: Sequence[str]) -> list[str]:
    return [f"These flags of --serve-command are ignored: {', '.join(flags)}."] if flags else []
