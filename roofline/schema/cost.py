"""What a fleet costs to own or to rent, beside an API for the same traffic."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import msgspec

from ..frames import Rows
from .prices import HOURS_A_MONTH, GpuPrice, Prices

Way = Literal["own", "rent", "api"]


class PricedGpus(NamedTuple):
    """So many GPUs of one kind."""

    gpus: int
    price: GpuPrice
    watts: float
    power_source: str  # probed or datasheet


class Spending(msgspec.Struct, frozen=True, kw_only=True):
    way: Way
    per_hour: float
    per_month: float
    per_million_output_tokens: float
    per_million_tokens: float  # input and output together


class Cost(msgspec.Struct, frozen=True, kw_only=True):
    """The bill, spread over the usual load. The first three fields are for the cheaper of owning and renting."""

    per_hour: float
    per_million_output_tokens: float
    per_million_tokens: float
    api_per_hour: float | None = None  # for the same traffic
    break_even_rate: float | None = None  # the least usual rate whose own fleet costs no more than the API
    breaks_even: bool | None = None  # whether there is any such rate
    break_even_gpus: int | None = None
    rent_per_hour: float | None = None
    own_per_hour: float | None = None
    hosting: Way = "rent"  # the cheaper of own and rent
    cheapest: Way = "rent"
    ways: list[Spending] = []
    usual_rate: float = 0.0  # requests a second
    usual_output_tok_s: float = 0.0
    purchase: float | None = None  # of all the GPUs
    watts: float | None = None  # of each, if they are owned
    power_source: str | None = None
    payback_months: dict[Way, float | None] = {}  # of the purchase, against each other way; None for never


def hourly(fleet: Sequence[PricedGpus]) -> dict[Way, float]:
    """The fleet's cost for an hour, owned and rented, where there is a price for that."""
    bills: dict[Way, float] = {
        "own": sum(cards.gpus * (cards.price.owning(cards.watts) or 0) for cards in fleet),
        "rent": sum(cards.gpus * (cards.price.rent or 0) for cards in fleet),
    }
    return {way: bill for way, bill in bills.items() if bill}


def price_fleet(
    fleet: Sequence[PricedGpus], prices: Prices, *, rate: float, input_len: float, output_len: float
) -> Cost:
    """The cost of a fleet that serves `rate` requests a second."""
    bills, requests = hourly(fleet), rate * 3600
    hosting = min(bills, key=bills.__getitem__)
    if prices.has_api:
        bills["api"] = requests * prices.of_a_request(input_len, output_len)
    ways = {
        way: Spending(
            way=way,
            per_hour=bill,
            per_month=bill * HOURS_A_MONTH,
            per_million_output_tokens=1e6 * bill / (requests * output_len),
            per_million_tokens=1e6 * bill / (requests * (input_len + output_len)),
        )
        for way, bill in bills.items()
    }
    cost = Cost(
        per_hour=bills[hosting],
        per_million_output_tokens=ways[hosting].per_million_output_tokens,
        per_million_tokens=ways[hosting].per_million_tokens,
        api_per_hour=bills.get("api"),
        rent_per_hour=bills.get("rent"),
        own_per_hour=bills.get("own"),
        hosting=hosting,
        cheapest=min(bills, key=bills.__getitem__),
        ways=Rows(ways.values()),
        usual_rate=rate,
        usual_output_tok_s=rate * output_len,
    )
    return _with_payback(cost, fleet, bills) if "own" in bills else cost


def _with_payback(cost: Cost, fleet: Sequence[PricedGpus], bills: dict[Way, float]) -> Cost:
    purchase = sum(cards.gpus * (cards.price.purchase or 0) for cards in fleet)
    running = sum(cards.gpus * cards.price.running(cards.watts) for cards in fleet)
    return msgspec.structs.replace(
        cost,
        purchase=purchase,
        watts=sum(cards.gpus * cards.watts for cards in fleet) / sum(cards.gpus for cards in fleet),
        power_source=" and ".join(dict.fromkeys(cards.power_source for cards in fleet)),
        payback_months={
            way: purchase / (bill - running) / HOURS_A_MONTH if bill > running else None
            for way, bill in bills.items()
            if way != "own"
        },
    )
