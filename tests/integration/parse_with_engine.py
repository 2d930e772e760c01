"""Run by an engine's own Python. Takes JSON lists of words, and prints a JSON list of those that its parsers refuse."""

import argparse
import contextlib
import io
import json
import sys
from functools import cache


@cache
def vllm_parsers():
    import vllm.platforms
    from vllm.platforms.cpu import CpuPlatform

    vllm.platforms.current_platform = CpuPlatform()  # its defaults ask for a device
    from vllm.benchmarks.serve import add_cli_args
    from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    serve, bench = make_arg_parser(FlexibleArgumentParser()), FlexibleArgumentParser()
    add_cli_args(bench)
    return lambda words: validate_parsed_serve_args(serve.parse_args(words)), bench.parse_args


@cache
def sglang_parser():
    from sglang.srt.server_args import ServerArgs

    parser = argparse.ArgumentParser(allow_abbrev=False)
    ServerArgs.add_cli_args(parser)
    return parser.parse_args


def parse(words):
    match words:
        case ["vllm", "serve", *rest]:
            vllm_parsers()[0](rest)
        case ["vllm", "bench", "serve", *rest]:
            vllm_parsers()[1](rest)
        case ["python", "-m", "sglang.launch_server", *rest]:
            sglang_parser()(rest)
        case _:
            raise ValueError("no parser for this program")


refused = []
for words in json.load(sys.stdin):
    with contextlib.redirect_stderr(io.StringIO()) as said:
        try:
            parse(words)
        except (SystemExit, ValueError, TypeError) as error:
            refused.append([words, f"{said.getvalue()[-300:]} {error}"])
print(json.dumps(refused))
