name: tiny
task: sarcasm
data:
  path: data/mine/posts.csv
  shift: data/mine/other.csv
  columns: {}
  encoding:
  train_posts:
  pilot:
  seed: 0
  held_out: 0.2
  drop_overlap: true
  avoid: []
  max_skipped: 0.05
  caption_characters: 400
model:
  name: base
  revision: main
  picture_size: 64
  precision: float32
  adapter:
prompt:
  turns:
  - ask: Name the main object.
    start: The main object is a
    max_tokens: 6
  - ask: 'Caption: "{caption}" How does the writer feel?'
    start: The writer feels
    max_tokens: 5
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
  detector: supplied
  local_model: facebook/detr-resnet-50
  cloud_endpoint:
  min_score: 0.5
  entities: stems
  sigma: 90
train:
  epochs: 2
  batch_size: 2
  learning_rate: 0.002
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
  margin_posts: 6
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
  seed:
compute:
  launcher:
  generation_batch: 2
  micro_batch: 2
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
