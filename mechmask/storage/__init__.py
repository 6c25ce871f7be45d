"""What lies on disk: files, output folders and Hugging Face checkpoints."""
