"""Plans a job within its memory cap, and runs it in chunks on threads, GPUs or a cluster."""
