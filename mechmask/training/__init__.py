"""The recipe, and masked fine-tuning on the Hugging Face Trainer."""
