# The paper's recipe on MMSD2.0 and RedEval. It has never run with these weights: docs/gpus.md.
# Values marked "paper" are from its section 3.1. The others are our choices.
data:
  path: coderchen01/MMSD2.0
  shift: data/redeval
  drop_overlap: except-mmsd2  # Its official splits stay as they are.

model:
  name: llava-hf/llava-1.5-7b-hf  # paper
  picture_size: 336

prompt:  # paper: the explanation comes first, and the cue then asks for the answer
  turns:
    - ask: 'Caption: "{caption}" Explain whether the caption is meant as written, given the picture.'
      start: ""
      max_tokens: 96
  one_sentence: false
  direct: 'Caption: "{caption}"'

bootstrap: {temperature: 1}  # Below 1, the explanations lose diversity in each iteration.
guards:
  sample: true  # paper: sections 2.2 and 3.4
  centre: false
  balance: false
  weight_answer: false
  fit_label: false

focus:
  detector: cloud-vision  # paper
  entities: syntax  # paper: NLTK
  sigma: 90

train:
  epochs: 2  # paper
  batch_size: 32  # paper
  learning_rate: 3e-5  # paper
  lora_rank: 128  # paper
  lora_alpha: 256  # paper
  over_tokens: sum  # paper: Eq. 3 and 5
  dpo_over: set  # paper: Eq. 7
  beta: 0.1

evaluate: {margin_posts: 100}

compute:
  launcher: torchrun --standalone --nproc-per-node gpu  # paper: ZeRO-2
  generation_batch: 32
  micro_batch: 2
  activation_checkpointing: true
  checkpoint_steps: 500  # Each checkpoint writes 4 GB, while the GPUs wait.

methods:
  s3: {losses: {focusing: 1}}
  star: {bootstrap: {rationalise: true}, train: {restart: true}}  # As in Zelikman et al.
  no-self-training: {losses: {focusing: 1}}
  no-self-calibrating: {losses: {focusing: 1}}
  text-dpo: {losses: {focusing: 1}}
  label-only: {learning_rate: null}
  multi-view:
    encoder: openai/clip-vit-base-patch32
    classifier: {width: 512, epochs: 10, batch_size: 32}
  retrieval: {encoder: openai/clip-vit-base-patch32}
  caption-only: {description: {max_tokens: 64}}

# Tables 2 and 3, and Figure 6. S³-MSD alone, at a tenth of the cost, is METHOD=s3.
iterations: 3  # paper
seeds: [0, 1, 2, 3, 4]  # paper: five runs
runs:
  iterated:
    - {method: s3}
    - {method: star}
    - {method: no-self-training}
    - {method: no-self-calibrating}
    - {method: no-self-focusing}
    - {method: text-dpo}
  matched:
    - {method: label-only, of: s3}
    - {method: multi-view, of: s3}
    - {method: retrieval, of: s3}
    - {method: caption-only, of: s3}
  verified: [{method: v-star, of: star}]
  compared: [{first: s3, second: v-star, seed: 0}]  # Figures 5, 7 and 8
