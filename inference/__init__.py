"""Using a trained model. Nothing here imports DeepSpeed or MLflow."""
