# LLaVA-1.5-7B on one 16 GB GPU, with QLoRA. It has never run on a GPU; docs/gpus.md has an estimate.
extends: paper
guards: {centre: true, balance: true, weight_answer: true}  # Our guards against label collapse.
data: {shift: null}
model: {quantisation: nf4}
focus: {detector: local}
train: {lora_rank: 64, lora_alpha: 128}  # The paper's rank of 128 would take 2.6 GB more.
compute: {launcher: null, generation_batch: 8, micro_batch: 1, checkpoint_steps: 20}
seeds: [0]
runs: {iterated: [{method: s3}], matched: [], verified: [], compared: []}
