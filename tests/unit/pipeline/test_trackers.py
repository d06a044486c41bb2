from pathlib import Path

import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import TrainerCallback

from s3msd.model.lora import create_adapter
from s3msd.pipeline import trackers
from s3msd.training.loop import fit_adapter
from s3msd.training.objective import Objective
from s3msd.utils.errors import InputError

CURVE_FILE = Path("live/plots/metrics/focusing.tsv")
CHECKPOINT_DIRECTORY = Path("checkpoints")


class InterruptCallback(TrainerCallback):
    def on_log(self, args, state, control, **_):
        if state.global_step == 3:
            raise KeyboardInterrupt


def test_trackers_log_live_and_resume_from_checkpoint(load_vlm, posts, make_examples, capsys):
    def train_with_trackers(*extra_callbacks):
        vlm, params = load_vlm(train={"epochs": 4}, compute={"checkpoint_steps": 2})
        adapter = create_adapter(vlm, params.train, 0)
        objective = Objective(vlm, params.get_method_settings("s3"), posts)
        callbacks = trackers.create_callbacks(
            ["dvclive", "tensorboard"], Path("live"), CHECKPOINT_DIRECTORY
        )
        return fit_adapter(
            adapter,
            objective,
            make_examples(params),
            0,
            CHECKPOINT_DIRECTORY,
            None,
            [*callbacks, *extra_callbacks],
        )

    with pytest.raises(KeyboardInterrupt):
        train_with_trackers(InterruptCallback())
    assert list(pd.read_csv(CURVE_FILE, sep="\t")["step"]) == [1, 2, 3]

    log = pd.DataFrame(train_with_trackers())
    assert list(log["step"]) == [1, 2, 3, 4, 5, 6]
    pd.testing.assert_frame_equal(pd.read_csv(CURVE_FILE, sep="\t"), log[["step", "focusing"]])
    events = EventAccumulator("live").Reload().Scalars("train/focusing")
    assert {event.step: event.value for event in events} == pytest.approx(
        dict(enumerate(log["focusing"], 1))
    )
    assert len(events) == 6
    assert str(log["focusing"].iloc[-1]) in Path("live/report.html").read_text()
    assert f"loss {log['loss'].iloc[-1]:.2f}, " in capsys.readouterr().err


def test_check_trackers_names_missing_package(monkeypatch):
    monkeypatch.setattr(trackers, "find_spec", lambda name: name != "wandb")
    with pytest.raises(InputError, match="pip install wandb"):
        trackers.check_trackers(["dvclive", "wandb"])
