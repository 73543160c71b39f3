"""The search for the minimal models that fit about as well as the best."""
