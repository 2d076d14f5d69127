"""Learn the prior by maximising the marginal likelihood."""
