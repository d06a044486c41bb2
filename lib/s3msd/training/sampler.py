"""Build stratified batches that do not depend on the world size."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass


def build_batch_schedule(
    strata: Sequence[int], epochs: float, batch_size: int, seed: int
) -> list[list[int]]:
    """Return the example indices of each optimizer step, with the epochs concatenated.

    Each stratum is spread evenly over an epoch. Otherwise class imbalance would dominate a small
    batch's gradient, and the model would oscillate between "yes" and "no".
    """
    rng = random.Random(seed)
    groups = [
        [index for index, value in enumerate(strata) if value == stratum]
        for stratum in sorted(set(strata))
    ]
    order: list[int] = []
    for _ in range(math.ceil(epochs)):
        positions = {}
        for group in groups:
            for offset, index in enumerate(rng.sample(group, len(group))):
                positions[index] = (offset + 0.5) / len(group)
        order += sorted(positions, key=positions.__getitem__)
    order = order[: round(len(strata) * epochs)]
    return [order[start : start + batch_size] for start in range(0, len(order), batch_size)]


@dataclass(frozen=True)
class MicroBatchPlan:
    """The split of a batch: one micro-batch per process and gradient accumulation step."""

    batch_size: int
    world_size: int
    accumulation_steps: int
    micro_batch_size: int

    @classmethod
    def create(cls, batch_size: int, world_size: int, max_size: int) -> "MicroBatchPlan":
        local_size = math.ceil(batch_size / world_size)
        step_count = math.ceil(local_size / max_size)
        return cls(batch_size, world_size, step_count, math.ceil(local_size / step_count))

    def partition_batch(self, batch: list[int], costs: Sequence[float]) -> list[list[int]]:
        """Return the micro-batches of `batch`, ordered by accumulation step and then by rank.

        Ranks synchronize after each accumulation step. So the costliest examples are spread out,
        and micro-batches of similar cost share a step.
        """
        size = self.micro_batch_size
        count = self.world_size * self.accumulation_steps
        if self.world_size == 1:
            return [batch[start : start + size] for start in range(0, count * size, size)]

        def sum_costs(indices: list[int]) -> float:
            return sum(costs[index] for index in indices)

        bins: list[list[int]] = [[] for _ in range(count)]
        for index in sorted(batch, key=costs.__getitem__, reverse=True):
            open_bins = (indices for indices in bins if len(indices) < size)
            min(open_bins, key=sum_costs).append(index)
        return sorted(bins, key=sum_costs, reverse=True)

    def build_weighted_rows(
        self, batches: list[list[int]], costs: Sequence[float]
    ) -> list[dict[str, float]]:
        """Return the trainer's dataset, in order: each row is an example's index and weight.

        A partial micro-batch is padded with a repeated example of weight 0. The other weights make
        the trainer's mean over the rows equal the summed loss divided by `batch_size`.
        """
        size = self.micro_batch_size
        weight = self.world_size * self.accumulation_steps * size / self.batch_size
        rows: list[dict[str, float]] = []
        for batch in batches:
            for indices in self.partition_batch(batch, costs):
                rows += [{"index": index, "weight": weight} for index in indices]
                rows += [{"index": batch[-1], "weight": 0.0}] * (size - len(indices))
        return rows
