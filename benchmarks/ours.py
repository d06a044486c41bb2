"""One iteration through the calls that the notebooks make, from empty caches."""

from s3msd.generation.batching import generate_responses
from s3msd.method import train
from s3msd.model.lora import load_model
from s3msd.training.checkpoints import delete_checkpoints
from workload import Workload


def run_bootstrap(workload: Workload) -> list[float]:
    params = workload.params
    vlm = load_model(params.model, params.compute.feature_cache_gb, None)
    batch_size = params.compute.generation_batch
    responses = generate_responses(
        vlm, params.prompt, workload.posts, batch_size, 1, params.bootstrap
    )
    return [response.log_odds for response in responses]


def run_training(workload: Workload) -> list[float]:
    settings = workload.params.get_method_settings("s3")
    trained = train(workload.posts, settings, 1, workload.examples)
    delete_checkpoints(trained.checkpoint_directory)
    return [row["loss"] for row in trained.log]
