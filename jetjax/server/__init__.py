"""`jetjax serve`: OpenAI's API over an `AsyncEngine`, and a page that shows the denoising."""
