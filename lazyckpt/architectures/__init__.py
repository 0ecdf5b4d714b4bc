"""All that is known of models."""
