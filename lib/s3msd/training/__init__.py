"""Train a LoRA adapter for one iteration, with the `SFTTrainer` of TRL."""
