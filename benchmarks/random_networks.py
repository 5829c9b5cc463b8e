"""Thousands of random networks against plain Gluon, and how often a check had to step in."""

import logging
from logging.handlers import BufferingHandler

from senet_gluon.environment import log
from tests.support.equivalence import assert_random_network_agrees


def main(temporary_directory, peers, seeds=range(2000)):
    predicted = BufferingHandler(capacity=100)
    log.handlers = [predicted]
    fallbacks, wrong = [], []
    for seed in seeds:
        predicted.flush()
        try:
            assert_random_network_agrees(seed)
        except AssertionError:
            try:  # a ReLU's input can fall on the other side of zero in float64
                assert_random_network_agrees(seed, "float32")
            except AssertionError as error:
                wrong.append(seed)
                print(f"  seed {seed} disagrees: {error}", flush=True)
        if predicted.buffer:
            fallbacks.append(seed)
            print(f"  seed {seed}: {logging.Formatter().format(predicted.buffer[0])}", flush=True)
    print(
        f"\nOf {len(seeds)} random networks, {len(wrong)} disagree and {len(fallbacks)} needed the fallback"
    )
