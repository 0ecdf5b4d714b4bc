"""The Hugging Face Hub as a source and a destination. Imported only when a job names it."""
