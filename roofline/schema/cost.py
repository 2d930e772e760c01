"""What a fleet costs to own or to rent, beside an API for the same traffic."""

import math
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
    card: str = ""

    @property
    def bought(self) -> int:
        return _in_whole_machines(self.gpus, self.price.sold_in or 1)

    @property
    def purchase(self) -> float:
        return self.bought * (self.price.purchase or 0)

    @property
    def owning(self) -> float:
        """The cost of an hour. Every card that was bought is paid off, and only those that serve draw power."""
        return self.purchase and self.purchase / self.price.lifetime_hours + self.gpus * self.price.running(self.watts)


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
    purchase: float | None = None  # of all the GPUs that are bought
    gpus_bought: int | None = None  # the fleet's, made up to whole machines
    sold_in: int | None = None  # GPUs in each
    watts: float | None = None  # of each, if they are owned
    power_source: str | None = None
    payback_months: dict[Way, float | None] = {}  # of the purchase, against each other way; None for never

    def per_hour_of(self, gpus: float, planned: int) -> float:
        """The cost of an hour for a fleet of so many GPUs, where this is the cost of one of `planned`."""
        if math.isinf(gpus):
            return gpus
        bought = _in_whole_machines(gpus, self.sold_in or 1) if gpus != planned else self.gpus_bought or planned
        rented = self.rent_per_hour and self.rent_per_hour * gpus / planned
        return min(filter(None, (rented, self.own_per_hour and self.own_per_hour * bought / (self.gpus_bought or 1))))


def _in_whole_machines(gpus: float, each: int) -> int:
    return each * math.ceil(gpus / each)


def _by_card(fleet: Sequence[PricedGpus]) -> list[PricedGpus]:
    """The fleet, with the pools of one card joined, since they can share machines."""
    joined: dict[tuple[str, GpuPrice], PricedGpus] = {}
    for cards in fleet:
        if other := joined.get(key := (cards.card, cards.price)):
            gpus = cards.gpus + other.gpus
            cards = cards._replace(
                gpus=gpus, watts=(cards.gpus * cards.watts + other.gpus * other.watts) / max(gpus, 1)
            )
        joined[key] = cards
    return list(joined.values())


def hourly(fleet: Sequence[PricedGpus]) -> dict[Way, float]:
    """The fleet's cost for an hour, owned and rented, where there is a price for that."""
    bills: dict[Way, float] = {
        "own": sum(cards.owning for cards in _by_card(fleet)),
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
    purchase = sum(cards.purchase for cards in _by_card(fleet))
    running = sum(cards.gpus * cards.price.running(cards.watts) for cards in fleet)
    return msgspec.structs.replace(
        cost,
        purchase=purchase,
        gpus_bought=sum(cards.bought for cards in _by_card(fleet)),
        sold_in=fleet[0].price.sold_in,
        watts=sum(cards.gpus * cards.watts for cards in fleet) / sum(cards.gpus for cards in fleet),
        power_source=" and ".join(dict.fromkeys(cards.power_source for cards in fleet)),
        payback_months={
            way: purchase / (bill - running) / HOURS_A_MONTH if bill > running else None
            for way, bill in bills.items()
            if way != "own"
        },
    )
