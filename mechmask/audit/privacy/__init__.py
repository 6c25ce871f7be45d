"""What a fine-tuned model gives away about each protected term."""
