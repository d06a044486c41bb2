"""One iteration as a careful user would write it with TRL, PEFT and `generate`, for any backbone.

Pixels go into every pass, the reference is scored live, and each loss term has its own forward.
To be fair to it, it does not tile images or compute the prompt's logits. It takes only the
dialogues' wording, the processor's settings and the order of the posts from `s3msd`.
"""

import re
from itertools import batched
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from PIL import Image
from transformers import AutoModelForImageTextToText
from trl import SFTConfig, SFTTrainer
from trl.trainer.sft_trainer import DataCollatorForVisionLanguageModeling

from s3msd.model.chat_template import ChatEncoder
from s3msd.model.image_features import IMAGE_PLACEHOLDER, ImageFeatures, get_processor_options
from s3msd.model.loading import get_decoder_path
from s3msd.model.vlm import VLM
from s3msd.records import Post
from s3msd.training.sampler import build_batch_schedule
from s3msd.training_sets import Example
from s3msd.utils.hashing import derive_seed
from workload import Workload

ONE_TOKEN_IMAGE = ImageFeatures("", torch.empty(1, 0), 0)
Batch = dict[str, Any]
View = tuple[Example, str]


class Recipe:
    """`tuned.py` overrides the attention, the input builders and the reference scores."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.posts = {post.id: post for post in workload.posts}
        settings = workload.params.model.model_copy(update={"fast_path": False})
        vlm = VLM(settings, 0)  # It loads no weights.
        self.backbone = vlm.backbone
        self.chat_encoder = ChatEncoder(vlm, workload.params.prompt)
        self.processor = vlm.processor
        for name, value in get_processor_options(vlm.backbone, settings.picture_size).items():
            setattr(self.processor.image_processor, name, value)
        self.model = AutoModelForImageTextToText.from_pretrained(
            vlm.directory,
            dtype=vlm.dtype,
            device_map=vlm.device,
            attn_implementation=self.select_attention(vlm.device, vlm.dtype),
        )

    def select_attention(self, device: torch.device, dtype: torch.dtype) -> str | None:
        return None

    def load_image(self, image_path: str) -> Image.Image:
        size = self.workload.params.model.picture_size
        return self.backbone.resize_image(Image.open(image_path), size)

    def build_generation_inputs(self, texts: list[str], image_paths: list[str]) -> Any:
        options = {"padding": True, "padding_side": "left", "add_special_tokens": False}
        images = [[self.load_image(image_path)] for image_path in image_paths]
        inputs = self.processor(text=texts, images=images, return_tensors="pt", **options)
        return inputs.to(self.model.device, self.model.dtype)

    def build_training_inputs(self, texts: list[str], image_paths: list[str]) -> Batch:
        rows = [
            {"text": text, "image": self.load_image(image_path)}
            for text, image_path in zip(texts, image_paths, strict=True)
        ]
        inputs = DataCollatorForVisionLanguageModeling(self.processor)(rows)
        return {name: inputs[name].to(self.model.device) for name in inputs.keys() - {"labels"}}

    def score_reference(self, model: Any, batch: Batch, views: list[View]) -> torch.Tensor:
        with torch.no_grad(), model.disable_adapter():
            return compute_log_probs(model, batch).sum(1)

    def render_text(self, tokens: list[int]) -> str:
        """Return the dialogue as text, with the image unexpanded."""
        index = tokens.index(IMAGE_PLACEHOLDER)
        decode = self.processor.tokenizer.decode
        image = self.chat_encoder.chat_format.image
        return decode(tokens[:index]) + image + decode(tokens[index + 1 :])

    def generate_replies(self, posts: list[Post], **options: Any) -> tuple[list[str], list[str]]:
        """Return each post's prompt and its completion."""
        prompts = [self.chat_encoder.encode_prompt(ONE_TOKEN_IMAGE, post.text) for post in posts]
        texts = list(map(self.render_text, prompts))
        inputs = self.build_generation_inputs(texts, [post.picture for post in posts])
        max_tokens = self.workload.params.prompt.turns[0].max_tokens
        tokens = self.model.generate(**inputs, max_new_tokens=max_tokens, **options)
        completions = tokens[:, inputs["input_ids"].shape[1] :]
        return texts, self.processor.batch_decode(completions, skip_special_tokens=True)

    def build_batch(self, views: list[View]) -> Batch:
        """Return one padded batch, with each token's role."""
        dialogues = []
        image_paths = []
        for example, view in views:
            post = self.posts[example.right.id]
            incorrect = example.wrong if view == "corrected" else None
            dialogues.append(
                self.chat_encoder.encode_dialogue(
                    ONE_TOKEN_IMAGE, post.text, example.right, incorrect
                )
            )
            image_paths.append((example.noised if view == "noised" else post).picture)
        texts = [self.render_text(dialogue.tokens) for dialogue in dialogues]
        batch = self.build_training_inputs(texts, image_paths)
        batch["roles"] = torch.zeros_like(batch["input_ids"])
        for row, length in enumerate(batch["attention_mask"].sum(1).tolist()):
            roles = dialogues[row].loss_mask[dialogues[row].tokens.index(IMAGE_PLACEHOLDER) + 1 :]
            batch["roles"][row, length - len(roles) : length] = torch.tensor(roles)
        return batch


@torch.inference_mode()
def run_bootstrap(workload: Workload, recipe_class: type[Recipe] = Recipe) -> list[float]:
    recipe = recipe_class(workload)
    params = workload.params
    encoder = recipe.chat_encoder
    tokenizer = recipe.processor.tokenizer
    cue = tokenizer.decode([encoder.end_token, *encoder.encode_cue()])
    log_odds = []
    for posts in map(list, batched(workload.posts, params.compute.generation_batch)):
        prompts, completions = recipe.generate_replies(
            posts,
            do_sample=True,
            temperature=params.bootstrap.temperature,
            top_k=params.bootstrap.top_k,
            eos_token_id=[encoder.end_token, *encoder.encode_text(".")[-1:]],
            pad_token_id=tokenizer.pad_token_id,
        )
        texts = [prompt + text + cue for prompt, text in zip(prompts, completions, strict=True)]
        inputs = recipe.build_generation_inputs(texts, [post.picture for post in posts])
        no, yes = recipe.model(**inputs, logits_to_keep=1).logits[:, -1, encoder.answer_tokens].T
        log_odds += (yes - no).tolist()
    return log_odds


def group_views_by_term(examples: list[Example]) -> dict[str, list[View]]:
    perturbed = [example for example in examples if example.noised]
    views = {
        "self_training": [(example, "clean") for example in examples if example.kept],
        "calibration": [(example, "corrected") for example in examples if example.wrong],
        "focusing": [(example, view) for view in ("clean", "noised") for example in perturbed],
    }
    return {term: term_views for term, term_views in views.items() if term_views}


def compute_log_probs(model: Any, batch: Batch) -> torch.Tensor:
    """Return each supervised token's log-probability, and zero elsewhere."""
    start = int(batch["roles"].any(0).nonzero()[0])
    is_target = batch["roles"][:, start:] > 0
    targets = batch["input_ids"][:, start:]
    inputs = {name: value for name, value in batch.items() if name != "roles"}
    logits = model(**inputs, logits_to_keep=targets.shape[1] + 1, use_cache=False).logits[:, :-1]
    losses = torch.nn.functional.cross_entropy(
        logits[is_target].float(), targets[is_target], reduction="none"
    )
    return losses.new_zeros(is_target.shape).masked_scatter(is_target, -losses)


class Trainer(SFTTrainer):
    loss_is_scaled_for_ga = False
    recipe: Recipe

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        workload = self.recipe.workload
        params = workload.params
        examples = [workload.examples[index] for index in inputs["indices"]]
        terms = []
        for term, views in group_views_by_term(examples).items():
            batch = self.recipe.build_batch(views)
            policy = compute_log_probs(model, batch)
            if term == "focusing":
                log_ratios = policy.sum(1) - self.recipe.score_reference(self.model, batch, views)
                clean, noisy = log_ratios.chunk(2)
                losses = -torch.nn.functional.logsigmoid(params.train.beta * (clean - noisy))
            else:
                losses = -policy.sum(1)
            terms.append(params.methods["s3"].losses[term] * losses.sum())
        return torch.stack(terms).sum() / self.args.per_device_train_batch_size


def run_training(workload: Workload, recipe_class: type[Recipe] = Recipe) -> list[float]:
    recipe = recipe_class(workload)
    settings = workload.params.train
    compute = workload.params.compute
    strata = [example.stratum for example in workload.examples]
    batches = build_batch_schedule(strata, settings.epochs, settings.batch_size, derive_seed(0, 1))
    decoder_pattern = re.escape(get_decoder_path(recipe.model)) + r"\..*"
    linear_layers = [
        name
        for name, module in recipe.model.named_modules()
        if isinstance(module, torch.nn.Linear) and re.fullmatch(decoder_pattern, name)
    ]
    lora = LoraConfig(
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha,
        lora_dropout=settings.lora_dropout,
        target_modules="|".join(map(re.escape, linear_layers)),
    )
    micro_batch_size = min(compute.micro_batch, settings.batch_size)
    config = SFTConfig(
        output_dir="checkpoints",
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        per_device_train_batch_size=micro_batch_size,
        gradient_accumulation_steps=settings.batch_size // micro_batch_size,
        learning_rate=settings.learning_rate,
        warmup_steps=int(settings.warmup * len(batches)),
        weight_decay=settings.weight_decay,
        max_grad_norm=settings.max_grad_norm,
        use_cpu=recipe.model.device.type == "cpu",
        bf16=recipe.model.dtype == torch.bfloat16,
        activation_checkpointing=compute.activation_checkpointing,
        dataset_kwargs={"skip_prepare_dataset": True},
        remove_unused_columns=False,
        dataloader_pin_memory=False,
        save_steps=compute.checkpoint_steps,
        logging_steps=1,
        report_to="none",
    )
    config._n_gpu = min(config.n_gpu, 1)  # Every recipe uses one GPU.
    torch.manual_seed(0)
    trainer = Trainer(
        model=get_peft_model(recipe.model, lora),
        args=config,
        train_dataset=Dataset.from_list([{"index": index} for batch in batches for index in batch]),
        data_collator=lambda rows: {"indices": [row["index"] for row in rows]},
        processing_class=recipe.processor,
    )
    trainer.recipe = recipe
    trainer.train()
    return [row["loss"] for row in trainer.state.log_history if "loss" in row]
