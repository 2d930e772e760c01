"""What the user pays: to rent a GPU, to own one, or to call an API. All in any one currency."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

from msgspec.structs import replace

from ...catalog.errors import InputError
from ..options import Amount, Count, Options, Text

MAX_PRICE = 1_000_000
HOURS_A_YEAR = 8760
HOURS_A_MONTH = HOURS_A_YEAR / 12
USUAL_LIFETIME_YEARS = 3.0

_EACH_CARD = {"gpu_hour": "--price", "purchase_price": "--purchase-price"}
_GPUS = Count(help="", most=256)


def _prices(text: str) -> tuple[float, ...]:
    parts = [part.strip(" $€£") for part in text.split(",")]
    if any(part.startswith("00") for part in parts[1:]):
        raise ValueError(f"commas separate the cards' prices, so write thousands without them, not as in {text!r}.")
    try:
        return tuple(map(float, parts))
    except ValueError:
        raise ValueError(f"{text!r} is not a number, or a list such as 2.50,0.90.") from None


class _Money(Text):
    def show(self, value: float | Sequence[float]) -> str:
        prices = value if isinstance(value, Sequence) else [value]
        return "; ".join(f"{price:,.2f}" if round(price, 2) == price else f"{price:,.10g}" for price in prices)


def _for_each_card(flag: str, what: str) -> Text:
    return _Money(flag, metavar="PRICE", parse=_prices, help=f"{what}; with several cards, a list in their order.")


def _price(flag: str, help: str, least: float = 0) -> Amount:
    return Amount(flag, help=help, least=least, most=MAX_PRICE)


class GpuPrice(NamedTuple):
    """What one GPU costs to rent or to own."""

    rent: float | None = None  # an hour
    purchase: float | None = None
    lifetime_hours: float = USUAL_LIFETIME_YEARS * HOURS_A_YEAR
    electricity: float = 0.0  # a kWh
    sold_in: int | None = None  # the multiple in which it is bought, if not the card's usual one

    def running(self, watts: float) -> float:
        return self.electricity * watts / 1000

    def owning(self, watts: float) -> float | None:
        return self.purchase and self.purchase / self.lifetime_hours + self.running(watts)


class Prices(Options, frozen=True, kw_only=True):
    gpu_hour: Annotated[float | Sequence[float] | None, _for_each_card("--price", "A GPU's rent for an hour")] = None
    purchase_price: Annotated[
        float | Sequence[float] | None,
        _for_each_card("--purchase-price", "A GPU's price, with its share of the host"),
    ] = None
    sold_in: Annotated[
        int | Sequence[int] | None,
        Text(
            "--sold-in", metavar="N", parse=lambda text: tuple(int(_GPUS.parse(part)) for part in text.split(",")),
            help="GPUs in each machine that you buy; one figure, or a list. By default, the smallest board.",
        ),
    ] = None  # fmt: skip
    lifetime_years: Annotated[
        float,
        Amount("--lifetime-years", help="Years to spread a purchase over; 3 by default.", least=0.01, most=50),
    ] = USUAL_LIFETIME_YEARS
    electricity_price: Annotated[float, _price("--electricity-price", "A kWh's price, for GPUs that you own.")] = 0.0
    prefill_gpu_hour: Annotated[float | None, _price("--prefill-price", "--price of the --prefill-gpu.", 1e-6)] = None
    prefill_purchase_price: Annotated[
        float | None, _price("--prefill-purchase-price", "--purchase-price of the --prefill-gpu.", 1e-6)
    ] = None
    api_input: Annotated[float, _price("--api-input-price", "An API's price for a million input tokens.")] = 0.0
    api_output: Annotated[float, _price("--api-price", "An API's price for a million output tokens.")] = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, flag in _EACH_CARD.items():
            if not all(0 < price <= MAX_PRICE for price in self._listed(name)):
                raise InputError(f"The price of a GPU must be above 0, and at most {MAX_PRICE:,}: see {flag}.")
        for gpus in self._listed("sold_in"):
            _GPUS.check("sold_in", gpus)
        if self.sold_in and not self.purchase_price:
            raise InputError("--sold-in is for GPUs you buy. Add --purchase-price.")
        if self.has_api and not self.has_gpus:
            raise InputError("To compare with an API, give the price of a GPU too: --price or --purchase-price.")
        if not self.purchase_price and (self.electricity_price or self.lifetime_years != USUAL_LIFETIME_YEARS):
            raise InputError("--lifetime-years and --electricity-price are for GPUs you buy. Add --purchase-price.")

    @property
    def has_gpus(self) -> bool:
        return bool(self.gpu_hour or self.purchase_price)

    @property
    def has_api(self) -> bool:
        return bool(self.api_input or self.api_output)

    @property
    def gpu_price(self) -> GpuPrice:
        """The price of the first card."""
        rent, purchase = (next(iter(self._listed(name)), None) for name in _EACH_CARD)
        sold_in = next(map(int, self._listed("sold_in")), None)
        return GpuPrice(rent, purchase, self.lifetime_years * HOURS_A_YEAR, self.electricity_price, sold_in)

    def prefill_gpu_price(self, is_same_card: bool) -> GpuPrice:
        own = self.gpu_price
        rent = self.prefill_gpu_hour or (own.rent if is_same_card else None)
        purchase = self.prefill_purchase_price or (own.purchase if is_same_card else None)
        if bool(rent) != bool(own.rent):
            raise InputError("Give a price for each kind of card: --price, and --prefill-price for --prefill-gpu.")
        if bool(purchase) != bool(own.purchase):
            raise InputError("Give a price for each kind of card: --purchase-price and --prefill-purchase-price.")
        return own._replace(rent=rent, purchase=purchase)

    def of_a_request(self, input_len: float, output_len: float) -> float:
        """The API's price for one request."""
        return (input_len * self.api_input + output_len * self.api_output) / 1e6

    def of_each(self, cards: int) -> list["Prices"]:
        lists = {name: prices for name in _EACH_CARD if (prices := self._listed(name))}
        for name, prices in lists.items():
            if len(prices) != cards:
                raise InputError(
                    f"Give one price for each card, with a decimal point: {cards}, not {len(prices)}, in"
                    f" {_EACH_CARD[name]}."
                )
        if len(sizes := self._listed("sold_in")) > 1:
            if len(sizes) != cards:
                raise InputError(f"Give --sold-in one figure, or one for each of the {cards} cards.")
            lists["sold_in"] = sizes
        return [replace(self, **{name: prices[card] for name, prices in lists.items()}) for card in range(cards)]

    def _listed(self, name: str) -> tuple[float, ...]:
        value = getattr(self, name)
        return tuple(value) if isinstance(value, Sequence) else () if value is None else (value,)
