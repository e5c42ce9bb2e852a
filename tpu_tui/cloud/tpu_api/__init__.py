"""The Cloud TPU API: its calls, its JSON and its gcloud commands."""
