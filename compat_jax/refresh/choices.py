"""The values that the options `strategy` and `order` of a refresh accept."""

from typing import Literal

StrategyChoice = Literal["auto", "blend", "bridge", "direct"]
Order = Literal["informative", "random", "least_confidence", "margin", "entropy"]

# These orders rank items by the uncertainty of the new model's classifier.
UNCERTAINTY_ORDERS = ("least_confidence", "margin", "entropy")
