"""Linear and latent attention, for which transformers has no interface."""
