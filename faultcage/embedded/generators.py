"""Uniform random number generators. Other distributions are kernels that transform their output."""

import os
import struct
import zlib
from typing import Any

import numpy as np
from numpy.random import MT19937, RandomState

from faultcage.embedded.kernels import Array, TorchError


def generate_seed() -> int:
    return int.from_bytes(os.urandom(4))


class HostGenerator:
    """Torch7's Mersenne Twister: a seed gives the same uniform numbers as it does there."""

    def __init__(self) -> None:
        self._bit_generator = MT19937()
        # RandomState uses the reference seeding algorithm, as Torch7 does; MT19937 alone hashes the seed first.
        self._random_state = RandomState(self._bit_generator)
        self._seed: int | None = None

    def set_seed(self, seed: int) -> None:
        self._seed = seed
        self._random_state.seed(seed % 2**32)

    def get_initial_seed(self) -> int:
        # Seeding on first use, which comes after any fork, keeps forks from sharing a sequence.
        if self._seed is None:
            self.set_seed(seed := generate_seed())
            return seed
        return self._seed

    def draw_uint32(self) -> int:
        self.get_initial_seed()
        return int(self._bit_generator.random_raw())

    def draw_uniform(self, sample_count: int) -> Array:
        self.get_initial_seed()
        return np.multiply(self._bit_generator.random_raw(sample_count), 2.0**-32)


class DeviceGenerator:
    """One device's generator. cuRAND cannot export its state, so each draw is seeded from the seed and a counter."""

    _STATE_FORMAT = struct.Struct("<qq")

    def __init__(self, random_state: Any) -> None:
        self._random_state = random_state
        self.set_seed(generate_seed())

    def set_seed(self, seed: int) -> None:
        self._seed, self._draw_count = seed, 0

    def get_initial_seed(self) -> int:
        return self._seed

    def get_state(self) -> bytes:
        return self._STATE_FORMAT.pack(self._seed, self._draw_count)

    def set_state(self, state: bytes) -> None:
        if len(state) != self._STATE_FORMAT.size:
            raise TorchError("RNG state is wrong size")
        self._seed, self._draw_count = self._STATE_FORMAT.unpack(state)

    def draw_uniform(self, sample_count: int) -> Array:
        self._random_state.seed(zlib.crc32(self.get_state()))
        self._draw_count += 1
        return self._random_state.random_sample(sample_count)
