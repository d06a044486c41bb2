"""Multi-view CLIP (Qin et al. 2023): three classifiers. The original also tunes its encoder."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from s3msd.baselines.clip_encoder import FrozenClipEncoder
from s3msd.config.pipeline import HEAD_DIM, ClassifierConfig, PipelineConfig
from s3msd.records import Post, Response
from s3msd.training.sampler import build_batch_schedule
from s3msd.utils import distributed, hardware
from s3msd.utils.errors import InputError
from s3msd.utils.io import read_versioned_json, write_atomically, write_versioned_json
from s3msd.utils.progress import create_progress_bar

VIEWS = ("text", "picture", "both")


class MultiViewClassifier(nn.Module):
    def __init__(self, widths: list[int], config: ClassifierConfig) -> None:
        super().__init__()
        width = config.width
        self.project = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(size), nn.Linear(size, width)) for size in widths
        )
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, width // HEAD_DIM, 4 * width, activation="gelu", batch_first=True
            )
            for _ in range(config.layers)
        )
        self.attention = nn.Linear(width, 1, bias=False)
        self.heads = nn.ModuleList(nn.Sequential(nn.GELU(), nn.Linear(width, 2)) for _ in VIEWS)

    def forward(self, posts: list[list[Tensor]]) -> Tensor:
        """Return logits of shape (post, label, view) from `FrozenClipEncoder` features."""
        device = self.attention.weight.device
        text, image = (
            project(pad_sequence(list(rows), batch_first=True).to(device))
            for project, rows in zip(self.project, zip(*posts, strict=True), strict=True)
        )
        joined = torch.cat([image, text], dim=1)
        lengths = torch.tensor([sum(map(len, post)) for post in posts], device=device)
        padding = torch.arange(joined.shape[1], device=device) >= lengths[:, None]
        for layer in self.layers:
            joined = layer(joined, src_key_padding_mask=padding)
        # Each embedding has now attended to the other modality's tokens.
        embeddings = joined[:, [0, image.shape[1]]]
        fused = (self.attention(embeddings).softmax(dim=1) * embeddings).sum(dim=1)
        views = zip(self.heads, (text[:, 0], image[:, 0], fused), strict=True)
        return torch.stack([head(view) for head, view in views], dim=2)


def train_classifier(
    params: PipelineConfig, method: str, seed: int, posts: list[Post], directory: Path
) -> list[dict[str, float]]:
    """Minimize the sum of the views' losses on rank 0, and save the classifier in `directory`."""
    if distributed.get_rank() > 0:
        return []
    config = params.methods[method].classifier
    assert config
    encoder = FrozenClipEncoder(params, method)
    widths = [rows.shape[1] for rows in encoder(posts[0])]
    torch.manual_seed(seed)
    model = MultiViewClassifier(widths, config).to(encoder.device)
    log = []
    labels = [post.label or 0 for post in posts]
    batches = build_batch_schedule(labels, config.epochs, config.batch_size, seed)
    learning_rate = params.get_method_settings(method).train.learning_rate
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches))
    with create_progress_bar("Training", len(batches)) as bar:
        for step, batch in enumerate(batches, start=1):
            logits = model([encoder(posts[index]) for index in batch])
            view_labels = [[labels[index]] * len(VIEWS) for index in batch]
            targets = torch.tensor(view_labels, device=logits.device)
            losses = nn.functional.cross_entropy(logits, targets, reduction="none").mean(dim=0)
            if not losses.isfinite().all():
                raise InputError(f"Training diverged. Lower methods.{method}.learning_rate.")
            optimizer.zero_grad()
            losses.sum().backward()
            optimizer.step()
            scheduler.step()
            by_view = dict(zip(VIEWS, losses.tolist(), strict=True))
            log.append({"step": step, "loss": sum(by_view.values()), **by_view})
            bar.update()
    metadata = {
        "saw_references": False,
        "hardware": hardware.get_hardware_info(params.model.precision),
        "widths": widths,
    } | params.methods[method].model_dump(include={"encoder", "classifier"})
    with write_atomically(directory) as temporary_path:
        write_versioned_json(temporary_path / "s3msd.json", "classifier", metadata)
        save_file(model.state_dict(), temporary_path / "classifier.safetensors")
    return log


def load_classifier(directory: Path) -> MultiViewClassifier:
    metadata = read_versioned_json(directory / "s3msd.json", "classifier")
    model = MultiViewClassifier(metadata["widths"], ClassifierConfig(**metadata["classifier"]))
    model.load_state_dict(load_file(directory / "classifier.safetensors"))
    return model.eval()


@torch.no_grad()
def classify_shard(
    params: PipelineConfig, method: str, directory: Path, splits: dict[str, list[Post]]
) -> list[tuple[str, Response, str]]:
    """Return `(split, response, precision)` for this rank's shard, summing view probabilities."""
    encoder = FrozenClipEncoder(params, method)
    model = load_classifier(directory).to(encoder.device)
    shard = distributed.get_rank_shard(
        [(name, post) for name, posts in splits.items() for post in posts]
    )
    results = []
    precision = str(encoder.dtype).removeprefix("torch.")
    with create_progress_bar("Classifying", len(shard)) as bar:
        for split, post in shard:
            no, yes = model([encoder(post)])[0].log_softmax(dim=0).logsumexp(dim=1).tolist()
            response = Response(post.id, 1, 0, (), yes - no, int(yes > no))
            results.append((split, response, precision))
            bar.update()
    return results
