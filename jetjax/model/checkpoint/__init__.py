"""Reading and writing checkpoints: Hugging Face folders, adapters, and jetjax's own format."""
