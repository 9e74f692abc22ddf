"""The price of a GPU-hour of each model."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from gpuwarden.base.errors import InputError
from gpuwarden.base.text import quoted


class Price(NamedTuple):
    """It applies to each model whose name has these words in a row. Without words, that is all."""

    model: str
    words: tuple[str, ...]
    amount: float

    def fits(self, model: str) -> bool:
        words, length = _words(model), len(self.words)
        return any(words[n : n + length] == self.words for n in range(len(words) + 1))


def parse_prices(given: Iterable[str]) -> list[Price]:
    """Read each [MODEL=]AMOUNT of --price. Raises InputError."""
    prices: dict[tuple[str, ...], Price] = {}
    for text in given:
        model, equals, amount = text.rpartition("=")
        is_amount = re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9})?", amount := amount.strip())
        if not is_amount or (equals and not _words(model)):
            raise InputError(
                f"--price: {quoted(text)} is not MODEL=AMOUNT; write H100=2.50, with a decimal "
                "point and without a currency"
            )
        price = Price(model, _words(model), float(amount))
        if prices.setdefault(price.words, price).amount != price.amount:
            raise InputError(f"--price: {quoted(text)} contradicts an earlier price; give one")
    return list(prices.values())


def price_of(model: str, prices: Iterable[Price]) -> Price | None:
    """Return the price that names the most of a model's words. Raises InputError on a tie."""
    fitting = sorted((e for e in prices if e.fits(model)), key=lambda e: -len(e.words))
    best = [each for each in fitting if len(each.words) == len(fitting[0].words)]
    if len({each.amount for each in best}) > 1:
        names = " and ".join(quoted(each.model) for each in best)
        raise InputError(
            f"--price: {names} fit the model {quoted(model)} alike; give a price for its full name"
        )
    return best[0] if best else None


def _words(name: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\W_]+", name.casefold()))
