"""Write precomputed model inputs: VAE latents, text embeddings and estimated poses."""
