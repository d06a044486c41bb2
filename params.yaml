# The settings of a run. docs/parameters.md explains each key; profiles/ holds overrides.

name: scenes  # Results go to runs/<name>.
task: sarcasm  # What "yes" means, for the model card. The model learns it from `prompt`.

data:
  path: data/scenes  # A table, a dataset directory, or a Hugging Face Hub name.
  shift: null  # A second dataset, used as the shifted split.
  pictures: null  # The image directory, if it is not under that of `path`.
  columns: {}  # Column names by role, such as {text: body, label: verdict}.
  encoding: null
  labels: {}  # Extra label values, such as {yes: [mild, strong], no: [none]}.
  train_posts: null  # Train on this many posts; null is all.
  pilot: null  # Subsample every split to this many posts, to test a long run.
  seed: 0
  held_out: 0.2
  drop_overlap: true
  avoid: []
  max_skipped: 0.05
  caption_characters: 2000
  references: null  # A second dataset, whose explanations the method `joint` learns.
  reference_posts: null
  score_references: false  # Score `joint` on that dataset's validation and test posts.

model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  revision: main
  picture_size: 512  # SmolVLM's native size. At 384 it fails to recognize many of the drawings.
  precision: auto
  quantisation: null  # nf4 loads the language model in 4 bits (QLoRA).
  fast_path: true  # false forces the slower reference path.
  adapter: null  # Start from an exported model, such as models/mine.

prompt:
  # The image comes first, since a small model otherwise infers it from the caption.
  # The answer is computed from the choices. For photographs, start from profiles/photos.yaml.
  turns:
    - ask: Name the main object.
      start: The main object is a
      max_tokens: 6
      fixed: true
    - ask: Is that a pleasant or an unpleasant thing?
      start: That is something
      choices: [pleasant, unpleasant]
      yes_needs: unpleasant
    - ask: 'Caption: "{caption}" Is the caption positive or negative?'
      start: The caption is
      choices: [positive, negative]
      yes_needs: positive
  yes_if: all  # "Yes" needs all of the choices above, or any one.
  answer_first: false  # One free-form response, which starts with "Yes" or "No".
  one_sentence: true
  cue: Is the caption sarcastic?  # Asked if there are no choices.
  correction: That is wrong.
  # Precedes the cue for a method that does not explain. It states the rule that the choices encode.
  direct: 'Caption: "{caption}" A positive caption on a picture of something unpleasant is sarcastic.'
  follow_ups: null  # For the method `joint`: see profiles/photos.yaml.
  hints: [The caption is sincere., The caption is sarcastic.]  # For bootstrap.rationalise.

bootstrap:
  samples: 1
  temperature: 0.05  # Untrained log-odds are small, so at 1 the sampled choices are almost random.
  top_k: 50
  rationalise: false
  pool: false  # Also train on earlier iterations' correct responses.

guards:  # Prevent label collapse. Only `sample` is from the paper.
  sample: true  # With false, the bootstrap is greedy.
  centre: true
  balance: true
  weight_answer: true
  fit_label: true
  min_class_share: 0.02
  max_alike: 0.5  # Stop if a larger fraction of the explanations are single words or repeats.
  max_copied: 1
  filters: []  # Filters on the self-training set, such as [finished].

focus:
  detector: supplied  # supplied, local or cloud-vision
  local_model: facebook/detr-resnet-50
  cloud_endpoint: null
  min_score: 0.5
  entities: stems  # stems or syntax
  perturbation: noise  # noise, blur, mask or swap
  sigma: 400  # With much less, the model still recognizes the drawings.

train:
  epochs: 1
  min_steps: 0  # Add epochs until an iteration has this many steps.
  batch_size: 4
  learning_rate: 8e-4  # High, since the built-in dataset gives few steps.
  warmup: 0.05
  weight_decay: 0
  max_grad_norm: 1
  lora_rank: 16
  lora_alpha: 32
  lora_dropout: 0
  projector: false  # Add LoRA to the projector.
  beta: 1
  restart: false
  over_tokens: mean  # The reduction in Eq. 3 and 5. The paper uses a sum.
  dpo_over: batch  # Average Eq. 7 over all posts. The paper averages it over its own set.

evaluate:
  splits: [valid, test, shift]  # Use [valid] while you tune.
  margin_posts: 6
  swap_posts: 100

experiments:  # For the rows of `runs` that docs/experiments.md describes.
  candidates: [3, 5]
  subset: 250
  probe_posts: 200
  study_posts: 100
  bertscore_model: FacebookAI/roberta-large
  bertscore_layer: 17

report:
  method: s3  # The method that the others are compared with.
  files: {}  # External predictions, such as {their-model: data/theirs.csv}.

export: {method: s3, seed: null}  # To models/<name>. A null seed is the method's first.

compute:  # Speed and memory. Changing these reruns nothing.
  launcher: null  # For several GPUs: torchrun --standalone --nproc-per-node gpu
  generation_batch: 40
  micro_batch: 2
  activation_checkpointing: false
  feature_cache_gb: 5
  checkpoint_steps: 25
  trackers: [dvclive]  # Stream the losses to live/: dvclive, tensorboard or wandb.

methods:
  s3:
    losses: {self_training: 1, calibration: 1, focusing: 0.02}
  star:
    losses: {self_training: 1}
  no-self-calibrating:
    losses: {self_training: 1, focusing: 0.02}
  no-self-focusing:
    losses: {self_training: 1, calibration: 1}
  no-self-training:
    losses: {calibration: 1, focusing: 0.02}
  text-dpo:
    losses: {self_training: 1, text_dpo: 1, focusing: 0.02}
  label-only:
    losses: {labels: 1}
    explains: false
    learning_rate: 1.6e-3  # Its best learning rate on the validation posts of `scenes`.
  v-star:
    losses: {text_dpo: 1}
  fine-tuned:
    losses: {explanation: 1}
  multi-view:
    losses: {labels: 1}
    explains: false
    learning_rate: 5e-4
    encoder: google/siglip-base-patch16-224
    classifier: {layers: 3, width: 128, epochs: 5, batch_size: 16}
  retrieval:
    losses: {labels: 1}
    explains: false
    encoder: google/siglip-base-patch16-224
    retrieves: true
  caption-only:
    losses: {labels: 1}
    explains: false
    description: {ask: Describe the picture., start: The picture shows, max_tokens: 24}

# What to run. DVC names stages by their index in these lists, so add new rows at the end.
seeds: [0]
runs:
  iterated:
    - {method: s3, seed: 0}
  matched:
    - {method: label-only, seed: 0, of: s3}
  verified: []  # Such as {method: v-star, seed: 0, of: star}
  explained: []
  hosted: []
  probed: []
  compared: []
later_iterations:  # DVC has no arithmetic, so each iteration names the previous one.
  - {k: 2, prev: 1}
