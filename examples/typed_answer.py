"""A plain script that gets its answer as a dataclass: python typed_answer.py "Slow and loud" """

import sys
from dataclasses import dataclass
from typing import Literal

import supervisor


@dataclass
class Review:
    stars: Literal[1, 2, 3, 4, 5]
    complaints: list[str]


with supervisor.sync.open_supervisor(supervisor.load_config()) as sup:
    review = sup.complete(f"Rate this review: {sys.argv[1]}", schema=Review).value

print("*" * review.stars, ", ".join(review.complaints))
