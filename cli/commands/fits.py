"""`roofcast fits`: which models a card holds, alone or side by side."""

from collections.abc import Sequence
from typing import Annotated, Any

from ...catalog.errors import InfeasibleError
from ...roofline import api
from ...roofline.api import OPTIONS, Flag, ModelFit, Text
from ..options.command import Positional, among, command
from ..options.common import GPU_HELP, MODEL_HELP, Json
from ..terminal import figure, gib, print_json, print_table, say
from ..waiting import working

_AS_IN_A_PLAN = (
    *("weights", "kv_dtype", "engine", "engine_version", "tp", "pp", "ecc", "link", "memory_fraction"),
    *("max_model_len", "max_num_seqs", "max_num_batched_tokens", "input_len", "output_len"),
)
_COLUMNS = "Model", "Fits", "Precision", "Weights a GPU", "Longest, tokens", "Requests at once", "Tokens/s for one"


@command(among(OPTIONS, *_AS_IN_A_PLAN))
def fits(
    models: Annotated[
        Sequence[str], Positional(metavar="MODEL...", help=f"{MODEL_HELP} By default, the whole catalog.")
    ] = (),
    gpu: Annotated[
        str | None, Text("--gpu", metavar="GPU", help=f"{GPU_HELP} By default, the GPU probed last.")
    ] = None,
    together: Annotated[
        bool, Flag("--together", help="Check that the models fit on the card at once, and give each a memory fraction.")
    ] = False,
    as_json: Json = False,
    **options: Any,
) -> int:
    """Show which models fit in a GPU's memory.

    For each model, it gives the precision, the longest context, the requests that fit at once and one user's speed.
    """
    with working("Trying each model"):
        answers = api.fits(models, gpu, together=together, **options)
    if as_json:
        print_json(answers)
    elif together:
        _show_together(answers)
    else:
        _show(answers, with_reasons=bool(models))
    return 0 if any(each.fits for each in answers) or not models else InfeasibleError.exit_code


def _show(answers: Sequence[ModelFit], with_reasons: bool) -> None:
    fitting = sum(each.fits for each in answers)
    say(f"Models that fit on {_cards(answers[0])}: {fitting:,} of {len(answers):,}\n", "bold")
    explained = answers if with_reasons else [] if fitting else answers[:1]
    print_table("", _COLUMNS, map(_row, answers), left=3)
    for each in explained:
        if each.reason:
            say(f"{each.model} at {each.weights}: {each.reason.removesuffix('.')}.")
    say(
        "Longest is the largest --max-model-len that fits. The last two columns, of requests that fit and one user's"
        f" speed, assume {answers[0].request_len:,} tokens of prompt and reply together (--input-len, --output-len)."
    )


def _cards(fitting: ModelFit) -> str:
    return f"{fitting.gpus} × {fitting.gpu}"


def _row(fitting: ModelFit) -> list[str]:
    room = fitting.instead or fitting
    verdict = "yes" if fitting.fits else "if quantised" if fitting.instead else "no"
    label = [
        fitting.model + (" (estimated)" if fitting.estimated else ""),
        verdict,
        room.weights,
        gib(room.weight_bytes),
    ]
    if not room.tok_s:
        return [*label, "", "", ""]
    return [*label, f"{room.max_model_len:,}", f"{room.requests_at_once:,}", f"{figure(room.tok_s)} ({room.source})"]


def _show_together(answers: Sequence[ModelFit]) -> None:
    if not answers[0].fits:
        say(f"The models do not fit together on {_cards(answers[0])}.", "bold")
        for reason in dict.fromkeys(each.reason for each in answers):
            say(f"{reason}".removesuffix(".") + ".")
        say("Try fewer bits (--weights), a shorter --max-model-len, or a larger card.")
        return
    say(f"The models fit together on {_cards(answers[0])}.\n", "bold")
    rows = [[*_row(each), str(each.memory_fraction or ""), str(each.port)] for each in answers]
    print_table("", [*_COLUMNS, "Memory fraction", "Port"], rows, left=3)
    say("Start them in this order, waiting until each is up. The speeds assume that only one model is busy at a time.")
    if not answers[0].memory_fraction:
        say("llama.cpp reserves a full context for each slot, so a longer --max-model-len gives fewer slots.")
    for each in answers:
        say(each.command or "")
