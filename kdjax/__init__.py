"""Train a student model from black-box teachers."""
