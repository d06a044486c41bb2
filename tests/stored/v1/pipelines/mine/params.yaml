# Written by `make` from params.yaml and profiles/mine.yaml. Edits here are overwritten.
name: mine
task: sarcasm
data:
  path: data/mine/posts.csv
  shift: null
  columns: {}
  encoding: null
  train_posts: null
  pilot: null
  seed: 0
  held_out: 0.2
  drop_overlap: true
  avoid: []
  max_skipped: 0.05
  caption_characters: 400
model:
  name: base
  revision: main
  picture_size: 256
  precision: float32
  adapter: null
prompt:
  turns:
  - ask: 'Caption: "{caption}" What is going on?'
    start: The picture shows
    max_tokens: 16
  one_sentence: true
  cue: Is the caption sarcastic?
  correction: That is wrong.
  direct: 'Caption: "{caption}"'
  hints:
  - The caption is sincere.
  - The caption is sarcastic.
bootstrap:
  samples: 2
  temperature: 0.3
  top_k: 50
  rationalise: false
guards:
  sample: true
  centre: true
  balance: true
  weight_answer: true
  min_class_share: 0.02
  max_copied: 1
focus:
  detector: local
  local_model: facebook/detr-resnet-50
  cloud_endpoint: null
  min_score: 0.9
  entities: syntax
  sigma: 90
train:
  epochs: 1
  batch_size: 2
  learning_rate: 0.0012
  warmup: 0.05
  weight_decay: 0
  max_grad_norm: 1
  lora_rank: 2
  lora_alpha: 4
  lora_dropout: 0.1
  beta: 1
  restart: false
evaluate:
  splits:
  - valid
  - test
  - shift
  margin_posts: 12
experiments:
  candidates:
  - 3
  - 5
  subset: 250
  probe_posts: 200
  study_posts: 100
  bertscore_model: FacebookAI/roberta-large
  bertscore_layer: 17
report:
  method: s3
  files: {}
export:
  method: s3
  seed: null
compute:
  launcher: null
  generation_batch: 2
  micro_batch: 4
  activation_checkpointing: false
  feature_cache_gb: 5
  checkpoint_steps: 3
methods:
  s3:
    losses:
      self_training: 1
      calibration: 1
      focusing: 0.02
  star:
    losses:
      self_training: 1
  no-self-calibrating:
    losses:
      self_training: 1
      focusing: 0.02
  no-self-focusing:
    losses:
      self_training: 1
      calibration: 1
  no-self-training:
    losses:
      labels: 1
      calibration: 1
      focusing: 0.02
  text-dpo:
    losses:
      self_training: 1
      text_dpo: 1
      focusing: 0.02
  label-only:
    losses:
      labels: 1
    explains: false
  v-star:
    losses:
      text_dpo: 1
  fine-tuned:
    losses:
      explanation: 1
seeds:
- 0
runs:
  iterated:
  - method: s3
    seed: 0
  matched: []
  verified: []
  explained: []
  hosted: []
  probed: []
  compared: []
later_iterations: []
