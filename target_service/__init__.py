"""The Target service: judges guesses with the model whose output the user gets."""
