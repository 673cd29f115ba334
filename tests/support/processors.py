"""Logits processors for servers to import."""

import ctypes
import time


def only_42(input_ids, scores):
    scores[:, 42] += 1000
    return scores


def sleeps(input_ids, scores):
    time.sleep(3600)


def holds_the_gil(input_ids, scores):
    ctypes.PyDLL(None).sleep(3600)
