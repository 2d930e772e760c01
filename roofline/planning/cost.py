"""What a fleet costs at the user's prices, and whether an API would be cheaper."""

import msgspec

from .job import Prices


class Cost(msgspec.Struct, frozen=True, kw_only=True):
    """At the usual load, which is what the bill is spread over."""

    per_hour: float
    per_million_output_tokens: float
    per_million_tokens: float  # input and output together
    api_per_hour: float | None = None  # for the same traffic
    break_even_rate: float | None = None  # requests a second above which this fleet is cheaper than the API
    breaks_even: bool | None = None  # whether the fleet can carry that rate


def price_fleet(
    per_hour: float, prices: Prices, *, rate: float, capacity: float, input_len: float, output_len: float
) -> Cost:
    """`rate` and `capacity` are requests a second."""
    millions_of_requests = rate * 3600 / 1e6
    cost = Cost(
        per_hour=per_hour,
        per_million_output_tokens=per_hour / (millions_of_requests * output_len),
        per_million_tokens=per_hour / (millions_of_requests * (input_len + output_len)),
    )
    api_per_hour = millions_of_requests * (input_len * prices.api_input + output_len * prices.api_output)
    if not api_per_hour:
        return cost
    break_even = rate * per_hour / api_per_hour
    return msgspec.structs.replace(
        cost, api_per_hour=api_per_hour, break_even_rate=break_even, breaks_even=break_even <= capacity
    )
