"""Own, rent or an API; batch jobs; and mixed fleets."""

import pytest

from roofcast.cli.app import main
from roofcast.roofline import api

ONE_GPU = {"tp": 1, "pp": 1, "input_len": 750, "output_len": 250}
OWNED = {"purchase_price": 8760.0, "lifetime_years": 2, "electricity_price": 0.2}


def plan(gpu="l40s", model="Qwen3-8B", **options):
    return api.solve(api.Job.of(model, **ONE_GPU | options), gpu).plan


def test_owning_by_hand():
    result = plan(rate=1, spare=1, gpu_hour=1.07, api_output=1.0, **OWNED)
    cost, power = result.cost, 0.350 * 0.2
    assert (result.fleet.gpus, cost.watts, cost.power_source) == (2, 350, "datasheet")
    assert (cost.own_per_hour, cost.rent_per_hour, cost.api_per_hour) == pytest.approx((2 * (0.5 + power), 2.14, 0.9))
    assert (cost.hosting, cost.cheapest, cost.per_hour) == ("own", "api", cost.own_per_hour)
    assert cost.payback_months == pytest.approx({"rent": 12, "api": 2 * 8760 / (0.9 - 2 * power) / 730})
    own = cost.ways.to_frame().set_index("way").loc["own"]
    assert (own.per_month, own.per_million_output_tokens) == pytest.approx((730 * 1.14, 1.14 / 0.9))


def test_probed_power_replaces_the_rated(monkeypatch):
    monkeypatch.setattr(api.Calibration, "watts", lambda self, op: 400.0)
    cost = plan("h100-sxm", tp=2, **OWNED).cost
    assert (cost.power_source, cost.own_per_hour) == ("probed", pytest.approx(4 * 0.5 + 2 * 0.08))  # a board of four


def test_a_purchase_never_pays_back_if_its_power_costs_more_than_the_api():
    assert plan(rate=0.01, api_output=0.1, **OWNED).cost.payback_months == {"api": None}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--deadline 8h", "add --batch-requests"),
        ("--batch-requests 10 --deadline 8", "with its unit"),
        ("--batch-requests 10 --rate 3", "Leave out rates"),
        ("--batch-requests 10 --tpot-slo 30", "latency targets"),
        ("--electricity-price 0.2", "Add --purchase-price"),
        ("--purchase-price 30,000", "thousands"),
        ("--purchase-price 7,500", "one price for each card"),
        ("--purchase-price nan", "above 0"),
    ],
)
def test_options_that_do_not_go_together_get_one_line(words, cause, capsys):
    assert main(["plan", "Qwen3-8B", "--gpu", "l40s", *words.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
