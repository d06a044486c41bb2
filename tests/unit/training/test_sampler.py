import pytest
from hypothesis import given
from hypothesis import strategies as st

from s3msd.training.sampler import MicroBatchPlan, build_batch_schedule


def test_schedule_includes_examples_once_per_epoch():
    batches = build_batch_schedule([0] * 5 + [1] * 4, epochs=2, batch_size=4, seed=0)
    assert [len(batch) for batch in batches] == [4, 4, 4, 4, 2]
    order = [index for batch in batches for index in batch]
    assert sorted(order[:9]) == sorted(order[9:]) == list(range(9))
    assert order[:9] != order[9:]


@given(st.integers(1, 40), st.integers(0, 99))
def test_schedule_preserves_class_balance(class_size, seed):
    answers = [0] * class_size + [1] * class_size
    for batch in build_batch_schedule(answers, 3, 4, seed):
        assert 2 * sum(answers[index] for index in batch) == len(batch)


def test_schedule_spreads_rare_stratum():
    strata = [0] * 30 + [1] * 10
    batches = build_batch_schedule(strata, 1, 4, 0)
    assert [sum(strata[index] for index in batch) for batch in batches] == [1] * 10


@given(*(st.integers(1, maximum) for maximum in (70, 33, 9, 5)))
def test_micro_batch_plan_preserves_examples_and_weights(
    example_count, batch_size, world_size, max_size
):
    plan = MicroBatchPlan.create(batch_size, world_size, max_size)
    batches = build_batch_schedule([0] * example_count, 2, batch_size, 0)
    rows = plan.build_weighted_rows(batches, [index % 3 for index in range(example_count)])
    rows_per_step = world_size * plan.accumulation_steps * plan.micro_batch_size
    assert plan.micro_batch_size <= max_size
    assert len(rows) == len(batches) * rows_per_step
    for step, batch in enumerate(batches):
        step_rows = rows[step * rows_per_step : (step + 1) * rows_per_step]
        unpadded = [row for row in step_rows if row["weight"]]
        assert sorted(row["index"] for row in unpadded) == sorted(batch)
        weights = [row["weight"] / rows_per_step for row in unpadded]
        assert weights == pytest.approx([1 / batch_size] * len(batch))
